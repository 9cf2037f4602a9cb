"""Seeded ONNX attention, in many spellings and with masks and uneven operands, held to the float contract."""

import contract
import numpy as np
from onnx import ValueInfoProto, helper, numpy_helper

import strop

LOWEST = np.finfo("f").min
MASKS = ("none", "padding", "causal", "window", "scattered", "by-head")
SPELLINGS = ("add", "where")
FILLS = (-np.inf, LOWEST, -1e4)
TROUBLES = ("none", "none", "hidden-values", "biased-keys", "feature", "sink", "sharp", "offset", "tiny", "huge")


def visible(rng, kind, batch, heads, queries, keys):
    """Which keys each query sees, as a mask that broadcasts against the scores. Every query sees one at least."""
    ahead = np.arange(keys) - np.arange(keys - queries, keys).clip(0)[:, None]
    if kind == "padding":
        return np.arange(keys) < rng.integers(1, keys + 1, (batch, 1, 1, 1))
    if kind == "causal":
        return ahead <= 0
    if kind == "window":
        return (ahead <= 0) & (ahead > -rng.integers(1, keys + 1))
    return (rng.random((batch, heads if kind == "by-head" else 1, queries, keys)) < 0.5) | (ahead == 0)


def trouble(rng, kind, q, k, v, mask):
    """Make the operands uneven, in place, by a factor of up to a million."""
    size = np.float32(10 ** rng.uniform(0, 6))
    if kind == "hidden-values":
        hidden = ~np.broadcast_to(mask, (*q.shape[:-1], k.shape[-2])).any((1, 2))
        v *= np.where(hidden[:, None, :, None], size, 1)
    elif kind == "biased-keys":
        k[..., 0] += size**0.5
    elif kind == "feature":
        v[..., rng.integers(v.shape[-1])] *= size
    elif kind == "sink":  # a key that takes most of the weight, and has a small value
        q[..., 0], k[..., 0, 0], v[..., 0, :] = 4, 10, v[..., 0, :] / size**0.5
    elif kind == "sharp":
        q *= size**0.25
    elif kind == "offset":
        v += size
    elif kind in ("tiny", "huge"):
        v *= size ** (-5 if kind == "tiny" else 5)


def model_file(feed, scale, spelling, fill, varies):
    nodes = [
        helper.make_node("Transpose", ["k"], ["kt"], perm=[0, 1, 3, 2]),
        helper.make_node("MatMul", ["q", "kt"], ["products"]),
        helper.make_node("Mul", ["products", "scale"], ["scores"]),
    ]
    if "mask" not in feed:
        nodes.append(helper.make_node("Identity", ["scores"], ["masked"]))
    elif spelling == "where":
        nodes.append(helper.make_node("Where", ["mask", "scores", "fill"], ["masked"]))
    else:
        nodes.append(helper.make_node("Where", ["mask", "zero", "fill"], ["bias"]))
        nodes.append(helper.make_node("Add", ["scores", "bias"], ["masked"]))
    nodes += [helper.make_node("Softmax", ["masked"], ["weights"]), helper.make_node("MatMul", ["weights", "v"], ["y"])]
    shapes = {name: list(x.shape) for name, x in feed.items()}
    if varies:
        shapes["q"][2], shapes["k"][2], shapes["v"][2] = "queries", "keys", "keys"
        if "mask" in feed:
            shapes["mask"][-2:] = [1 if shapes["mask"][-2] == 1 else "queries", "keys"]
    kinds = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feed.items()}
    inputs = [helper.make_tensor_value_info(name, kinds[name], shapes[name]) for name in feed]
    numbers = {"scale": scale, "fill": fill, "zero": 0}
    constants = [numpy_helper.from_array(np.float32(number), name) for name, number in numbers.items()]
    graph = helper.make_graph(nodes, "attention", inputs, [ValueInfoProto(name="y")], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9).SerializeToString()


def expected(q, k, v, mask, scale, spelling, fill, precision):
    """Scores may have float32's error at any precision. A score's error is the relative error of its weight."""
    q, k, v = (x.astype(float) for x in (q, k, v))
    scores, terms = (a @ b.swapaxes(-1, -2) * scale for a, b in ((q, k), (np.abs(q), np.abs(k))))
    scores = np.where(mask, scores, fill + scores if spelling == "add" else fill)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    total = contract.summed(np.matmul, contract.exact(weights), v, precision)
    drift = 2 * contract.LAST_PLACE * terms.max(-1, keepdims=True)
    return contract.Bounded(total.value, total.error + drift * (weights @ np.abs(v)))


def check(seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    batch, heads, depth, keys = pick(1, 2), pick(1, 2, 3), pick(8, 20, 32, 64), int(rng.integers(1, pick(40, 300)))
    queries, shared = pick(keys, keys, 1, int(rng.integers(1, 70))), pick(heads, heads, 1)
    q = rng.standard_normal((batch, heads, queries, depth), np.float32)
    k, v = (rng.standard_normal((batch, shared, keys, size), np.float32) for size in (depth, pick(depth, 6)))
    mask_kind, trouble_kind, spelling, fill = pick(*MASKS), pick(*TROUBLES), pick(*SPELLINGS), pick(*FILLS)
    mask = True if mask_kind == "none" else visible(rng, mask_kind, batch, heads, queries, keys)
    trouble(rng, trouble_kind, q, k, v, mask)
    feed = {"q": q, "k": k, "v": v} | ({} if mask is True else {"mask": mask})
    scale, precision = float(np.float32(depth**-0.5)), pick(32, 16)
    options = {"precision": precision, "force": "attention/int16", "threads": pick(1, 1, 2)}
    (got,) = strop.load(model_file(feed, scale, spelling, fill, varies=seed % 2), **options).run(feed)
    what = f"seed {seed}, {q.shape}, {v.shape}, {mask_kind}, {trouble_kind}, {spelling} {fill}, {options}"
    contract.assert_meets(got, expected(q, k, v, mask, scale, spelling, fill, precision), what)
