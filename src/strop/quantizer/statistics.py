"""What the samples tell about a network's tensors, in memory that does not depend on their number."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from strop.quantizer.network import Layer

SLOTS = 64  # samples whose peaks are kept apart; later ones share their slots
PATCHES = 256  # taken from each sample for a layer's moments
DEEPEST = 640  # inputs whose correlations are kept together; a deeper layer is cut into parts


class Peaks:
    """The least and the greatest value of each channel, for each sample. Zero counts as a value."""

    def __init__(self, channels: int, axis: int | None) -> None:
        self.axis, self.count, self.elements = axis, 0, 0
        self.slots = np.zeros((2, SLOTS, channels), np.float32)

    def add(self, array: np.ndarray) -> bool:
        """Whether all its numbers are finite. Those that are not leave no trace."""
        others = tuple(axis for axis in range(array.ndim) if axis != self.axis)
        found = np.reshape([-array.min(others, initial=0), array.max(others, initial=0)], (2, -1))
        is_finite = np.isfinite(found)
        slot = self.slots[:, self.count % SLOTS]
        np.maximum(slot, np.where(is_finite, found, 0), out=slot)
        self.count += 1
        self.elements += array.size
        return bool(is_finite.all())

    @property
    def sizes(self) -> np.ndarray:
        """[negative or positive, slot, channel]."""
        return self.slots[:, : min(self.count, SLOTS)]

    @property
    def values_per_peak(self) -> float:
        return max(self.elements / self.sizes[0].size, 1)


@dataclass
class Moments:
    """Of a layer's input patches. `sums` is [groups, parts, depth], and `products` has one more axis of that depth."""

    layer: Layer
    sums: np.ndarray
    products: np.ndarray
    count: int = 0

    @staticmethod
    def of(layer: Layer) -> Moments:
        depth, channels = layer.weights[0].size, layer.weights.shape[-1]
        parts = next((n for n in range(1, channels + 1) if channels % n == 0 and depth <= n * DEEPEST), channels)
        shape = (layer.groups, parts, depth // parts)
        return Moments(layer, np.zeros(shape), np.zeros((*shape, shape[-1]), np.float32))

    def add(self, array: np.ndarray, rng: np.random.Generator) -> None:
        if array.size:
            patches = self.cut(_patches(self.layer, array, rng))
            self.sums += patches.sum(-2)
            self.products += np.swapaxes(patches, -1, -2) @ patches
            self.count += patches.shape[-2]

    def cut(self, rows: np.ndarray) -> np.ndarray:
        """[groups, rows, taps, channels of a group] as [groups, parts, rows, depth]."""
        groups, parts, depth = self.sums.shape
        by_part = rows.reshape(*rows.shape[:3], parts, -1).transpose(0, 3, 1, 2, 4)
        return np.ascontiguousarray(by_part).reshape(groups, parts, -1, depth)

    def cut_weights(self, weights: np.ndarray) -> np.ndarray:
        groups, channels = self.layer.groups, weights.shape[-1]
        return self.cut(weights.reshape(groups, len(weights) // groups, -1, channels))

    def joined_weights(self, parts: np.ndarray) -> np.ndarray:
        """The inverse of `cut_weights`."""
        shape = self.layer.weights.shape
        by_tap = parts.reshape(*parts.shape[:3], -1, shape[-1] // parts.shape[1])
        return by_tap.transpose(0, 2, 3, 1, 4).reshape(shape)


def _patches(layer: Layer, array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """What the kernel meets at random places, as [groups, patches, taps, channels of a group]."""
    image, kernel = np.moveaxis(array, layer.axis, -1), layer.weights.shape[1:-1]
    if not kernel:
        image = image.reshape(-1, layer.weights.shape[-1])
    extent = np.array(image.shape[:-1])
    taps = np.indices((1, *kernel)).reshape(len(extent), -1) * np.array([1, *layer.dilations])[:, None]
    span = taps.max(1)
    room = extent if layer.padded else np.maximum(extent - span, 1)
    chosen = rng.choice(room.prod(), min(PATCHES, room.prod()), replace=False)
    corners = np.array(np.unravel_index(chosen, room)) - (span[:, None] // 2 if layer.padded else 0)
    places = corners[:, :, None] + taps[:, None, :]
    held = places.clip(0, extent[:, None, None] - 1)
    patches = image[tuple(held)]
    patches[(held != places).any(0)] = 0
    return patches.reshape(*patches.shape[:2], layer.groups, -1).transpose(2, 0, 1, 3)
