"""PyTorch's ATen graphs: `.pt2` files, exported programs, and the regions of `torch.compile`."""

from __future__ import annotations

from strop.formats.aten import operators
from strop.formats.aten.archive import read_archive
from strop.ir import Graph
from strop.storage.external import Folder


def read(data: bytes, folder: Folder | None = None) -> Graph:
    return read_archive(data)
