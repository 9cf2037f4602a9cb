"""A few ONNX operators in NumPy, as an oracle for empty tensors, on some of which ONNX Runtime crashes.

What is invalid or has no agreed meaning is a `ValueError` or an `IndexError`.
"""

import numpy as np
from onnx import helper, numpy_helper


def run(graph, inputs, outer=None):
    values = dict(outer or {"": None}) | {each.name: numpy_helper.to_array(each) for each in graph.initializer}
    values |= {each.name: array for each, array in zip(graph.input, inputs, strict=True)}
    for node in graph.node:
        attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        operands = [values[name] for name in node.input]
        if node.op_type in CONTROL:
            results = CONTROL[node.op_type](values, *operands, **attrs)
        else:
            results = [PLAIN[node.op_type](*operands, **attrs)]
        values.update(zip(node.output, map(np.asarray, results)))
    return [values[each.name] for each in graph.output]


def _slice(x, start, stop, axis, step=(1,)):
    first = max(start[0], -x.shape[axis[0]])  # unlike in Python, a start before the first element takes that one
    return x[(*[slice(None)] * axis[0], slice(first, stop[0], step[0]))]


def _reshape(x, shape, allowzero=0):
    return x.reshape([old if new == 0 and not allowzero else new for old, new in zip((*x.shape, 0), shape)])


def _pad(x, pads, fill=None, axes=None):
    axes = range(x.ndim) if axes is None else axes
    pairs = dict(zip(axes, pads.reshape(2, -1).T))
    return np.pad(x, [pairs.get(axis, (0, 0)) for axis in range(x.ndim)])


def _convolve(x, weights, strides):
    windows = np.lib.stride_tricks.sliding_window_view(x, weights.shape[2], 2)[:, :, :: strides[0]]
    return np.einsum("nctk,ock->not", windows, weights)


def _if(outer, condition, then_branch, else_branch):
    return run(then_branch if condition.item() else else_branch, [], outer)


def _loop(outer, trips, running, *carried, body):
    for turn in range(trips):
        running, *carried = run(body, [np.array(turn, np.int64), running, *carried], outer)
        if not running:
            break
    return carried


def _scan(outer, state, x, body, scan_input_axes, scan_input_directions, scan_output_axes, num_scan_inputs):
    """A Scan with one state, one series and one output."""
    first, rows, series = state, [], np.moveaxis(x, scan_input_axes[0], 0)
    for row in series[::-1] if scan_input_directions[0] else series:
        state, output = run(body, [state, row], outer)
        rows.append(output)
        if state.shape != first.shape:
            raise ValueError("a state cannot change shape")
    return state, np.stack(rows, scan_output_axes[0])


CONTROL = {"If": _if, "Loop": _loop, "Scan": _scan}
PLAIN = {
    "Abs": np.abs,
    "Add": np.add,
    "Cast": lambda x, to: x.astype(helper.tensor_dtype_to_np_dtype(to)),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Conv": _convolve,
    "CumSum": lambda x, axis: np.cumsum(x, int(axis)),
    "Div": lambda a, b: (a / b).astype(a.dtype),
    "Equal": np.equal,
    "Expand": lambda x, shape: x * np.ones(shape, x.dtype),
    "Gather": lambda x, indices, axis: np.take(x, indices, axis),
    "Greater": np.greater,
    "Identity": lambda x: x,
    "MatMul": np.matmul,
    "Min": np.minimum,
    "Mod": lambda a, b, fmod=0: np.fmod(a, b) if fmod else np.mod(a, b),
    "Mul": np.multiply,
    "NonZero": lambda x: np.array(np.nonzero(x), np.int64),
    "Pad": _pad,
    "Range": np.arange,
    "ReduceSum": lambda x, axes=None, keepdims=1: x.sum(None if axes is None else tuple(axes), keepdims=bool(keepdims)),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end], np.int64),
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Sub": np.subtract,
    "Tile": np.tile,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Trilu": lambda x, upper: np.triu(x) if upper else np.tril(x),
}
