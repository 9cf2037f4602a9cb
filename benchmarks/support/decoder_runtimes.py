"""One interface to each way of running a decoder: `start(tokens)` begins afresh, and `step()` writes a greedy token."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np


class Session:
    """The usual loop around `InferenceSession.run`. `module` is ONNX Runtime or strop's drop-in."""

    def __init__(self, module, folder: Path, threads: int):
        options = module.SessionOptions()
        options.intra_op_num_threads = threads
        self.session = module.InferenceSession(folder / "model.onnx", options)
        self.names = [each.name for each in self.session.get_inputs()]
        pasts = [each for each in self.session.get_inputs() if each.name.startswith("past")]
        genai = folder / "genai_config.json"
        head = json.loads(genai.read_text())["model"]["decoder"]["head_size"] if genai.exists() else None
        self.empty = {each.name: np.zeros((1, each.shape[1], 0, head or each.shape[3]), np.float32) for each in pasts}
        outputs = [each.name for each in self.session.get_outputs()]
        self.presents = {name: outputs.index(name.replace("past_key_values", "present")) for name in self.empty}

    def start(self, tokens):
        self.past, self.length = self.empty, 0
        return self.extend(tokens)

    def step(self):
        self.extend([self.token])

    def extend(self, tokens):
        """The logits of every new position."""
        start, self.length = self.length, self.length + len(tokens)
        feed = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, self.length), np.int64)} | self.past
        if "position_ids" in self.names:
            feed["position_ids"] = np.arange(start, self.length)[None]
        results = self.session.run(None, feed)
        self.past = {name: results[i] for name, i in self.presents.items()}
        self.token = int(results[0][0, -1].argmax())
        return results[0][0]


def onnxruntime_session(folder: Path, threads: int) -> Session:
    import onnxruntime

    return Session(onnxruntime, folder, threads)


def strop_session(folder: Path, threads: int) -> Session:
    import strop.compat.onnxruntime

    return Session(strop.compat.onnxruntime, folder, threads)


class StropGenerate:
    def __init__(self, folder: Path, threads: int):
        import strop

        self.decoder = strop.Decoder(folder, threads=threads)

    def start(self, tokens):
        self.context = self.decoder.context()
        self.token = int(self.context.extend(tokens).argmax())

    def step(self):
        self.token = int(self.context.extend([self.token]).argmax())


class GenAI:
    def __init__(self, folder: Path, threads: int):
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.genai, self.model = genai, genai.Model(config)

    def start(self, tokens):
        length, parameters = len(tokens) + 200, self.genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=length, min_length=length, do_sample=False)
        self.generator = self.genai.Generator(self.model, parameters)
        self.generator.append_tokens(tokens)
        self.step()  # which only picks the first token, from the prompt's logits

    def step(self):
        self.generator.generate_next_token()
        self.token = int(self.generator.get_next_tokens()[0])
