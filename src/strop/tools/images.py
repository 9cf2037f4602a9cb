"""Image files as model inputs."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from strop.errors import InputError
from strop.ir import Expr, Shape
from strop.runtime.binding import Spec
from strop.tools.outputs import stored_values

if TYPE_CHECKING:
    from PIL.Image import Image

MODES = {1: "L", 3: "RGB", 4: "RGBA"}
LAYOUTS = ("nhwc", "nchw", "hwc", "chw", "hw")
WIDENED = ("PNG", "PPM")  # formats whose 16-bit pixels Pillow may hold in 32 bits


class Scaling(NamedTuple):
    """How pixels become a model's input.

    `real = (pixel - mean) / std` for pixels from 0 to 255, with one value or one for each channel.
    """

    mean: Sequence[float]
    std: Sequence[float]


class ScalingError(InputError):
    """The scaling is missing or wrong, so no other image would do better."""


def _layout(shape: Shape) -> str | None:
    """The axes of an input that could hold an image, as one of `LAYOUTS`."""
    for layout in LAYOUTS:
        dims = dict(zip(layout, shape))
        if len(layout) == len(shape) and dims.get("c", 1) in MODES and 1 not in (dims["h"], dims["w"]):
            return layout
    return None


def read_image(path: Path | BinaryIO, spec: Spec, scaling: Scaling | None = None) -> np.ndarray:
    """The image upright, in the input's size, layout and type. Without `scaling`, 8-bit inputs get the raw pixels."""
    from PIL import Image

    layout = _layout(spec.shape)
    image = _open(path)
    if layout is None:
        raise InputError(f"{path}: it is an image, but input {spec.name!r} is {spec.type}")
    dims = dict(zip(layout, spec.shape))
    image = _convert(image, MODES[int(dims.get("c", 1))])
    image = image.resize(_size(image.size, (dims["w"], dims["h"])), Image.Resampling.BILINEAR)
    pixels = _scale(np.atleast_3d(np.asarray(image)), spec, scaling)
    return np.einsum(f"nhwc->{layout}", pixels[None]).copy()


def _open(path: Path | BinaryIO) -> Image:
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as image:
            unbounded = image.mode == "F" or (image.mode == "I" and image.format not in WIDENED)
            upright = ImageOps.exif_transpose(image)
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path}: not a .npy, .npz, WAV or image file that strop reads; save HEIC as JPEG, and MP3 or M4A as WAV"
        ) from error
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"{path}: cannot read the image: {error}") from error
    if unbounded:
        raise InputError(
            f"{path}: a floating-point, signed or 32-bit image has no fixed range; save it as 8 or 16 bits, or as .npy"
        )
    if upright.mode.startswith("I") and 0 < np.asarray(upright).max() < 256:
        warnings.warn(f"{path}: it has 16 bits but no value over 255, so it is black; save it as 8 bits", stacklevel=3)
    return upright


def _convert(image: Image, mode: str) -> Image:
    from PIL import Image

    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255
        image = Image.fromarray(np.clip(np.round(np.asarray(image) / 257), 0, 255).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (image.convert("RGB") if image.mode == "LAB" else image).convert(mode)


def _size(have: tuple[int, int], wanted: Shape) -> tuple[int, int]:
    """The width and height to resize an image to. An open side keeps the image's proportions."""
    zoom = next((side / old for side, old in zip(wanted, have) if not isinstance(side, Expr)), 1)
    width, height = (max(1, round(old * zoom)) if isinstance(side, Expr) else side for side, old in zip(wanted, have))
    return width, height


def _scale(pixels: np.ndarray, spec: Spec, scaling: Scaling | None) -> np.ndarray:
    if scaling:
        _check_scaling(scaling, channels=pixels.shape[-1])
        mean, std = (np.asarray(numbers, np.float32) for numbers in scaling)
        return stored_values((pixels - mean) / std, spec)
    if spec.dtype.kind in "iu":
        middle = 128 if spec.dtype == np.int8 else 0
        return (pixels.astype(np.int32) - middle).astype(spec.dtype)
    raise ScalingError(
        f"input {spec.name!r} takes {spec.dtype.name}, and the model does not say how pixels are scaled: "
        "pass --mean and --std, as in --mean 127.5 --std 127.5 for values from -1 to 1"
    )


def _check_scaling(scaling: Scaling, channels: int) -> None:
    if not set(map(len, scaling)) <= {1, channels} or 0 in scaling.std or not np.isfinite(np.r_[scaling]).all():
        raise ScalingError(f"the mean and std each take 1 or {channels} finite values, and no std may be 0")
    if max(map(abs, scaling.std)) < 1:  # torchvision's figures, which are for pixels from 0 to 1
        mean, std = (",".join(f"{255 * number:g}" for number in numbers) for numbers in scaling)
        raise ScalingError(f"pixels run from 0 to 255 here, not from 0 to 1: pass --mean {mean} --std {std}")
