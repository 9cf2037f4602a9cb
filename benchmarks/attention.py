"""One layer of attention on one thread: its own kernel, the plain products that it replaces, and ONNX Runtime."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx.parser
import onnxruntime
from support.measure import arguments, markdown, selected, timed

import strop
from strop.tools.text import duration

# query heads, key heads, queries, keys, depth, and the mask
CASES = {
    "MiniLM, 16 tokens": (12, 12, 16, 16, 32, "padding"),
    "MiniLM, 64 tokens": (12, 12, 64, 64, 32, "padding"),
    "BERT, 384 tokens": (12, 12, 384, 384, 64, "padding"),
    "Swin, 16 windows": (48, 48, 49, 49, 32, "bias"),
    "ViT": (12, 12, 197, 197, 64, "none"),
    "Whisper's encoder": (6, 6, 1500, 1500, 64, "none"),
    "Whisper's decoder, across": (6, 6, 1, 1500, 64, "none"),
    "text recogniser": (8, 8, 40, 40, 15, "none"),
    "recommender": (2, 2, 26, 26, 8, "none"),
    "detector": (8, 8, 300, 300, 32, "none"),
    "prompt of 128": (9, 3, 128, 128, 64, "causal"),
    "prompt of 512, deep": (16, 4, 512, 512, 128, "causal"),
    "4 tokens after 200": (9, 3, 4, 204, 64, "causal"),
    "8 tokens after 200": (9, 3, 8, 208, 64, "causal"),
    "token after 128": (9, 3, 1, 129, 64, "causal"),
    "token after 1,000": (9, 3, 1, 1001, 64, "causal"),
}


def layer(heads: int, shared: int, depth: int, mask: np.ndarray | None) -> bytes:
    """One attention, as exporters write it, with open lengths."""
    sizes = f"int64[4] split = {{1, -1, {heads}, {depth}}}, int64[3] merged = {{1, -1, {heads * depth}}}"
    sizes += f", int64[5] copies = {{1, 1, {heads // shared}, 1, 1}}, int64[4] each = {{1, {heads}, -1, {depth}}}"
    bias = "" if mask is None else f", float[1, {mask.shape[1]}, {'q' if mask.shape[2] > 1 else 1}, k] mask"
    repeats = "".join(
        f"{x}1 = Unsqueeze({x}, two)  {x}2 = Expand({x}1, copies)  {x}3 = Reshape({x}2, each)  " for x in "kv"
    )
    text = f"""<ir_version: 10, opset_import: ["": 18]>
    layer (float[1, q, {heads * depth}] x, float[1, {shared}, k, {depth}] k, float[1, {shared}, k, {depth}] v{bias})
        => (float[] y) <{sizes}, int64[1] two = {{2}}, float scale = {{{depth**-0.5}}}> {{
        x1 = Reshape(x, split)  x2 = Transpose<perm = [0, 2, 1, 3]>(x1)
        {repeats if heads != shared else "k3 = Identity(k)  v3 = Identity(v)"}
        k4 = Transpose<perm = [0, 1, 3, 2]>(k3)  s = MatMul(x2, k4)  s1 = Mul(s, scale)
        s2 = {"Identity(s1)" if mask is None else "Add(s1, mask)"}
        w = Softmax(s2)  r = MatMul(w, v3)  r1 = Transpose<perm = [0, 2, 1, 3]>(r)  y = Reshape(r1, merged)
    }}"""
    return onnx.parser.parse_model(text).SerializeToString()


if __name__ == "__main__":
    args, rng, rows = arguments(__doc__), np.random.default_rng(0), []
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for name, (heads, shared, queries, keys, depth, kind) in selected(args, CASES).items():
        mask = {
            "padding": np.zeros((1, 1, 1, keys), np.float32),
            "bias": rng.standard_normal((1, heads, queries, keys), np.float32) if kind == "bias" else None,
            "causal": np.where(np.tri(queries, keys, keys - queries), 0, -np.inf).astype(np.float32)[None, None],
        }.get(kind)
        shapes = {"x": (1, queries, heads * depth), "k": (1, shared, keys, depth), "v": (1, shared, keys, depth)}
        feed = {key: rng.standard_normal(shape, np.float32) for key, shape in shapes.items()}
        feed |= {} if mask is None else {"mask": mask}
        data = layer(heads, shared, depth, mask)
        runs = {
            "kernel": partial(strop.load(data, threads=1).run, *feed.values()),
            "plain": partial(strop.load(data, threads=1, skip=["attention"]).run, *feed.values()),
            "peer": partial(onnxruntime.InferenceSession(data, options).run, None, feed),
        }
        np.testing.assert_allclose(runs["kernel"]()[0], runs["peer"]()[0], atol=1e-5)
        own, plain, peer = timed(args, runs, 0.1)
        rate = 2 * heads * queries * keys * depth / own / 1e9
        rows.append([name, duration(own), f"{rate:.0f}", f"{plain / own:.2f}", f"{peer / own:.2f}"])
    print(markdown(["Layer", "Kernel", "GMAC/s, unmasked", "Over plain products", "Over ONNX Runtime"], rows))
