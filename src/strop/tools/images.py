"""Image files as model inputs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from strop.errors import InputError
from strop.ir import Expr, Shape
from strop.runtime.binding import Spec

if TYPE_CHECKING:
    from PIL.Image import Image

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
LAYOUTS = ("nhwc", "nchw", "hwc", "chw", "hw")


class Scaling(NamedTuple):
    """`real = (pixel - mean) / std` for pixels from 0 to 255, with one value or one for each channel."""

    mean: Sequence[float]
    std: Sequence[float]


def image_layout(shape: Shape) -> str | None:
    """The axes of an input that could hold an image, as one of `LAYOUTS`."""
    for layout in LAYOUTS:
        dims = dict(zip(layout, shape))
        if len(layout) == len(shape) and dims.get("c", 1) in MODES and 1 not in (dims["h"], dims["w"]):
            return layout
    return None


def read_image(path: Path | BinaryIO, spec: Spec, scaling: Scaling | None = None) -> np.ndarray:
    """The image upright, in the input's size, layout and type. Without `scaling`, 8-bit inputs get the raw pixels."""
    from PIL import Image

    layout = image_layout(spec.shape)
    image = _open(path)
    if layout is None:
        raise InputError(f"{path} is an image, but input {spec.name!r} is {spec.type}")
    dims = dict(zip(layout, spec.shape))
    image = _convert(image, MODES[int(dims.get("c", 1))])
    image = image.resize(_size(image.size, (dims["w"], dims["h"])), Image.Resampling.BILINEAR)
    pixels = _scale(np.atleast_3d(np.asarray(image)), spec, scaling)
    return np.einsum(f"nhwc->{layout}", pixels[None]).copy()


def _open(path: Path | BinaryIO) -> Image:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image)
    except UnidentifiedImageError as error:
        raise InputError(f"{path} is not a .npy, .npz, WAV or image file") from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"{path}: cannot read the image: {error}") from error


def _convert(image: Image, mode: str) -> Image:
    from PIL import Image

    if image.mode == "F":
        raise InputError("a floating-point image has no fixed range; save it as 8 or 16 bits, or as .npy")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        image = Image.fromarray(np.clip(np.round(np.asarray(image) / 257), 0, 255).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (image.convert("RGB") if image.mode == "LAB" else image).convert(mode)


def _size(have: tuple[int, int], wanted: Shape) -> tuple[int, int]:
    """A free side keeps the image's proportions."""
    zoom = next((side / old for side, old in zip(wanted, have) if not isinstance(side, Expr)), 1)
    width, height = (max(1, round(old * zoom)) if isinstance(side, Expr) else side for side, old in zip(wanted, have))
    return width, height


def _scale(pixels: np.ndarray, spec: Spec, scaling: Scaling | None) -> np.ndarray:
    floating = spec.dtype.kind not in "iu"
    if scaling is None:
        if floating:
            raise InputError(
                f"input {spec.name!r} takes {spec.dtype.name}, and the model does not say how pixels are scaled: "
                "pass --mean and --std, as in --mean 127.5 --std 127.5 for values from -1 to 1"
            )
        return (pixels.astype(np.int32) - 128 * (spec.dtype == np.int8)).astype(spec.dtype)
    channels = pixels.shape[-1]
    if (
        not {len(scaling.mean), len(scaling.std)} <= {1, channels}
        or 0 in scaling.std
        or not np.isfinite(np.r_[scaling]).all()
    ):
        raise InputError(f"the mean and std each take 1 or {channels} finite values, and no std may be 0")
    real = (pixels - np.asarray(scaling.mean, np.float32)) / np.asarray(scaling.std, np.float32)
    if floating:
        return real.astype(spec.dtype)
    if spec.quantization:
        real = real / spec.quantization.scale.flat[0] + spec.quantization.zero_point.flat[0]
    return np.clip(np.round(real), np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max).astype(spec.dtype)
