"""Sentence embeddings behind a threaded HTTP server, with one `Model` shared by all its threads.

    pip install "tokenizers>=1"
    python examples/embedding_server.py model.onnx tokenizer.json
    curl -d '["A cat sat.", "Prices rose."]' http://127.0.0.1:8000

The files are those of a BERT-style encoder, such as Xenova/all-MiniLM-L6-v2 on Hugging Face. Batch and length change
from request to request, and the model is compiled once for all of them.
"""

import argparse
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from tokenizers import Padding, Tokenizer, Truncation

import strop

MOST_BYTES, MOST_SENTENCES, MOST_TOKENS = 1 << 20, 64, 256

parser = argparse.ArgumentParser(description="Serve sentence embeddings.")
parser.add_argument("model")
parser.add_argument("tokenizer")
parser.add_argument("--port", type=int, default=8000)
args = parser.parse_args()

model = strop.load(args.model)
tokenizer = Tokenizer.from_file(args.tokenizer).compile()


def embed(sentences):
    """The mean of each sentence's token vectors, at unit length."""
    encodings = tokenizer.encode_batch(sentences, padding=Padding(), truncation=Truncation(MOST_TOKENS))
    ids, mask = np.array([each.ids for each in encodings]), np.array([each.attention_mask for each in encodings])
    tokens = model.run({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})[0]
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            sentences = json.loads(self.rfile.read(max(0, min(int(self.headers["Content-Length"]), MOST_BYTES))))
            if not isinstance(sentences, list) or not 0 < len(sentences) <= MOST_SENTENCES:
                raise ValueError
            body = json.dumps(embed(sentences).tolist()).encode()
        except (TypeError, ValueError):
            self.send_error(400, f"Send a JSON list of 1 to {MOST_SENTENCES} strings")
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # the default of 5 drops connections in a burst


with Server(("127.0.0.1", args.port), Handler) as server:
    print(f"Serving on http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
