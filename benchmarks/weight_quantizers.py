"""`strop quantize --weights 4` against llama.cpp's Q4_0, on SmolLM2-135M: KL divergence from float32, and size.

strop's files run in ONNX Runtime, and Q4_0 in llama.cpp. Python's reference manual is the calibration text.
It needs the `decoders` extra.
"""

from __future__ import annotations

import sys
import tempfile
from contextlib import closing
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from decoder_files import decoder_folder
from gguf_decoders import gguf_path
from scipy.special import log_softmax
from support.decoder_runtimes import onnxruntime_session
from support.gguf_files import LlamaCpp
from support.measure import markdown, stopwatch
from tokenizers import Tokenizer

import strop

PIECES, TOKENS = 8, 256
CALIBRATION_CHARACTERS = 40_000


def judged_pieces(folder: Path) -> list[list[int]]:
    """From the descriptions of scikit-learn's data sets, which share no text with the calibration."""
    import sklearn.datasets

    files = sorted((Path(sklearn.datasets.__file__).parent / "descr").glob("*.rst"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [tokenizer.encode(" ".join(path.read_text("utf-8").split())).ids for path in files]
    return [tokens[:TOKENS] for tokens in texts if len(tokens) >= TOKENS][:PIECES]


def onnx_logits(folder: Path, pieces: list[list[int]]) -> list[np.ndarray]:
    return list(map(onnxruntime_session(folder, 1).start, pieces))


def gguf_logits(path: Path, pieces: list[list[int]]) -> list[np.ndarray]:
    logits = []
    with closing(LlamaCpp(path, 1, 2 * TOKENS)) as peer:
        for piece in pieces:
            peer.rewind(0)
            logits.append(np.array(peer.extend([piece], every=True)))
    return logits


def divergence(found: list[np.ndarray], wanted: list[np.ndarray]) -> float:
    pairs = ((log_softmax(a, -1), log_softmax(b, -1)) for a, b in zip(found, wanted))
    return float(np.mean([(np.exp(b) * (b - a)).sum(-1) for a, b in pairs]))


def main() -> None:
    original, peer = decoder_folder("float"), gguf_path("smollm2", "Q4_0")
    pieces = judged_pieces(original)
    wanted = onnx_logits(original, pieces)
    rows = {"llama.cpp, Q4_0": (divergence(gguf_logits(peer, pieces), wanted), peer.stat().st_size, 0.0)}
    with tempfile.TemporaryDirectory() as scratch:
        text, path = Path(scratch, "text.txt"), Path(scratch, "model.onnx")
        text.write_text("\n".join(topic[: CALIBRATION_CHARACTERS // 60] for topic in topics.values()), "utf-8")
        for name, data in (("strop, no data", None), ("strop, with text", text)):
            seconds = stopwatch(strop.quantize, original / "model.onnx", path, data, weights=4)
            rows[name] = divergence(onnx_logits(path.parent, pieces), wanted), path.stat().st_size, seconds
    theirs, plain, taught = rows.values()
    cells = [
        [name, f"{kl:.4f}", f"{kl / theirs[0]:.2f}", f"{size:,}", f"{seconds:.0f}" if seconds else ""]
        for name, (kl, size, seconds) in rows.items()
    ]
    print(markdown(["File", "KL divergence", "Over Q4_0's", "Bytes", "Seconds to quantise"], cells))
    passed = taught[0] <= 0.7 * theirs[0] and plain[0] <= theirs[0] and max(plain[1], taught[1]) <= theirs[1]
    print("\npassed" if passed else "\nfailed")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
