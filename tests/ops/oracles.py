"""Meanings of the operators that NumPy lacks: ONNX Runtime where it has them, and naive loops elsewhere."""

import math

import numpy as np
import onnxruntime
from onnx import helper


def ort(op, *arrays, outputs=1, **attrs):
    names = [f"x{i}" for i in range(len(arrays))]
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), None) for n, a in zip(names, arrays)
    ]
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, **attrs)
    graph = helper.make_graph([node], op, inputs, [helper.make_empty_tensor_value_info(name) for name in results])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    found = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, dict(zip(names, arrays)))
    return found[0] if outputs == 1 else found


def on_floats(op, *arrays, **attrs):
    """ONNX Runtime in float32, which is exact for the small integers of these tests."""
    return ort(op, *[a.astype(np.float32) for a in arrays], **attrs).astype(arrays[0].dtype)


def nchw(x):
    return np.moveaxis(x, -1, 1)


def nhwc(x):
    return np.moveaxis(x, 1, -1)


def windows(x, size, stride, pad):
    """For each window of an NCHW image, its output position, and the rows and columns that are inside."""
    height, width = ((dim + 2 * pad - size) // stride + 1 for dim in x.shape[2:])
    for i, j in np.ndindex(height, width):
        yield (
            (i, j),
            *(
                range(max(k * stride - pad, 0), min(k * stride - pad + size, dim))
                for k, dim in zip((i, j), x.shape[2:])
            ),
        )


def pool(x, size, stride, pad, function):
    found = {
        place: function(x[:, :, rows][..., columns], rows, columns)
        for place, rows, columns in windows(x, size, stride, pad)
    }
    shape = [n + 1 for n in max(found)]
    return np.stack(list(found.values()), -1).reshape(*x.shape[:2], *shape)


def pool_positions(x, size, stride, pad):
    def position(cells, rows, columns):
        i, j = np.divmod(cells.reshape(*x.shape[:2], -1).argmax(-1), len(columns))
        return ((i + rows[0]) * x.shape[3] + j + columns[0]).astype(np.int32)

    return pool(x, size, stride, pad, position)


def unpool(x, positions, size):
    image = np.zeros((*x.shape[:2], math.prod(size)), x.dtype)
    for index in np.ndindex(x.shape):
        if positions[index] < image.shape[2]:
            image[*index[:2], positions[index]] = x[index]
    return image.reshape(*x.shape[:2], *size)


def segments(x, ids, count, function, empty):
    rows = [function(x[ids == s], axis=0) if s in ids else np.full(x.shape[1:], empty) for s in range(count)]
    return np.stack(rows).astype(x.dtype)


def space_to_batch(x, block, pads):
    padded = np.pad(x, [(0, 0), *pads, *[(0, 0)] * (x.ndim - 1 - len(block))])
    return np.concatenate(
        [padded[:, *[slice(k, None, b) for k, b in zip(place, block)]] for place in np.ndindex(*block)]
    )


def batch_to_space(x, block, crops):
    parts = np.split(x, math.prod(block))
    image = np.empty(
        [len(parts[0]), *np.multiply(x.shape[1 : 1 + len(block)], block), *x.shape[1 + len(block) :]], x.dtype
    )
    for part, place in zip(parts, np.ndindex(*block)):
        image[:, *[slice(k, None, b) for k, b in zip(place, block)]] = part
    return image[:, *[slice(before, -after or None) for before, after in crops]]


def reorg(x, stride):
    """Darknet's index arithmetic."""
    batch, channels, height, width = x.shape
    source, result, few = x.reshape(batch, -1), np.empty_like(x), channels // stride**2
    for k, j, i in np.ndindex(channels, height, width):
        dy, dx = divmod(k // few, stride)
        result[:, k, j, i] = source[
            :, i * stride + dx + width * stride * (j * stride + dy + height * stride * (k % few))
        ]
    return result.reshape(batch, -1, height // stride, width // stride)


def im2col(x, size, stride, pad):
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    patches = np.lib.stride_tricks.sliding_window_view(padded, size, (2, 3))[:, :, ::stride, ::stride]
    return patches.transpose(1, 4, 5, 0, 2, 3).reshape(x.shape[1] * math.prod(size), -1)


def col2im(columns, shape, size, stride, pad):
    places = im2col(np.arange(1, math.prod(shape) + 1).reshape(shape), size, stride, pad)
    return np.bincount(places.ravel(), columns.ravel(), math.prod(shape) + 1)[1:].reshape(shape).astype(columns.dtype)


def scatter_nd(x, indices, updates):
    result = x.copy()
    for index, update in zip(indices, updates):
        result[tuple(index)] = update
    return result


def psroipool(x, regions, depth, bins, scale):
    result = np.zeros((len(regions), depth, bins, bins), x.dtype)
    for r, d, i, j in np.ndindex(result.shape):
        cells = x[int(regions[r, 0]), (d * bins + i) * bins + j]
        for k, (low, high) in ((i, regions[r, [2, 4]]), (j, regions[r, [1, 3]])):
            start, end = math.floor(low + 0.5) * scale, math.floor(high + 1.5) * scale
            step = max(end - start, 0.1) / bins
            cells = cells[max(math.floor(k * step + start), 0) : max(math.ceil((k + 1) * step + start), 0)].T
        result[r, d, i, j] = cells.mean() if cells.size else 0
    return result


def suppress(boxes, scores, most, threshold, pixel=0):
    def area(low, high):
        return np.prod(np.maximum(high - low + pixel, 0))

    def overlap(a, b):
        shared = area(np.maximum(a[:2], b[:2]), np.minimum(a[2:], b[2:]))
        return shared and shared / (area(a[:2], a[2:]) + area(b[:2], b[2:]) - shared)

    kept = []
    for i in np.argsort(-scores, kind="stable"):
        if len(kept) < most and all(overlap(boxes[i], boxes[j]) <= threshold for j in kept):
            kept.append(i)
    return kept


def proposal(scores, deltas, info, scales, ratios, stride, pre_n, post_n, iou_threshold, min_size, iou_loss=False):
    sizes = []
    for ratio in ratios:
        width = math.floor(math.sqrt(stride * stride // ratio) + 0.5)
        sizes += [np.array([width, math.floor(width * ratio + 0.5)]) * scale for scale in scales]
    regions = []
    for n, (height, width, scale) in enumerate(info):
        boxes, ranks = [], []
        for y, x, a in np.ndindex(*scores.shape[2:], len(sizes)):
            center, size, delta = (
                np.array([x, y]) * stride + (stride - 1) / 2,
                sizes[a],
                deltas[n, 4 * a : 4 * a + 4, y, x],
            )
            if not iou_loss:
                center, size = center + delta[:2] * size, np.exp(delta[2:]) * size
            box = np.concatenate([center - (size - 1) / 2, center + (size - 1) / 2]) + delta * iou_loss
            box = np.clip(box, 0, [width - 1, height - 1] * 2)
            small = min(box[2:] - box[:2] + 1) < min_size * scale
            boxes.append(box + small * min_size * scale / 2 * np.array([-1, -1, 1, 1]))
            ranks.append(
                -1 if small or y >= height // stride or x >= width // stride else scores[n, len(sizes) + a, y, x]
            )
        best = np.argsort(-np.array(ranks), kind="stable")[:pre_n]
        kept = best[suppress(np.array(boxes)[best], np.array(ranks)[best], post_n, iou_threshold, pixel=1)]
        regions += [[n, *boxes[kept[i % len(kept)]]] for i in range(post_n)]
    return np.array(regions, np.float32)


def fsmn(frames, left, right, left_stride=1, right_stride=1, skip=0, length=None):
    """The result for each frame."""
    length = length or len(left) * left_stride + (len(right) - 1) * right_stride + 1
    history, results = [np.zeros_like(frames[0])] * length, []
    for run, frame in enumerate(frames, 1):
        history = [*history[1:], frame] if run > skip else history
        past = sum(left[len(left) - 1 - k] * history[k * left_stride] for k in range(len(left)))
        future = sum(right[m] * history[len(left) * left_stride + m * right_stride] for m in range(len(right)))
        results.append(history[(len(left) - 1) * left_stride] + past + future)
    return results


def latest_rows(chunks, weights, bias, length):
    rows = [np.zeros((length, len(weights)), weights.dtype), *[chunk[0] @ weights.T + bias for chunk in chunks]]
    return np.concatenate(rows)[-length:]
