"""What the register-tiled kernels share: where sums start, and the fused tail."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from strop.kernels.cursor import Cursor, Known, Lanes
from strop.kernels.terms import Term
from strop.simd import Vec, join, portable

SOURCE, WEIGHTS = 1, 2  # positions among a step's views


class Tail:
    """The step's result for a tile: several pixels, each a run of channels in a few vectors."""

    def __init__(
        self, at: Cursor, pixels: Sequence[int | None], pieces: Sequence[tuple[int, Lanes]], lanes: int
    ) -> None:
        self.pieces, self.lanes = pieces, lanes
        self.varying = at.varying(*pixels)
        self.biased = _bias_addition(at.step.result, self.varying)

    def start(self, at: Cursor, dtype: np.dtype) -> list[Vec]:
        """The first value of each vector of sums: the bias, which so costs no addition."""
        vectors = []
        for offset, piece in self.pieces:
            bias = at.fn.constant(0, dtype)
            if self.biased:
                bias = at.moved(piece.axis, offset).evaluate(_other(self.biased), piece, {})
            vectors += bias.splat(piece.width).split(self.lanes)
        return vectors

    def store(self, pixels: Sequence[Cursor], totals: Sequence[Sequence[Vec]]) -> None:
        for offset, piece in self.pieces:
            known = pixels[0].moved(piece.axis, offset).hoist(pixels[0].step.result, self.varying, piece)
            first, count = offset // self.lanes, -(-piece.width // self.lanes)
            places = [pixel.moved(piece.axis, offset) for pixel in pixels]
            sums = [join(vectors[first : first + count]).part(0, piece.width) for vectors in totals]
            for start, size in portable.pieces(len(pixels), self._together(pixels[0], piece)):
                if size == 1:
                    self.store_piece(places[start], piece, known, sums[start])
                else:
                    self._store_together(places[start : start + size], piece, known, join(sums[start : start + size]))

    def _together(self, at: Cursor, piece: Lanes) -> int:
        """How many pixels fill a vector of the result."""
        target, result = at.fn.target, at.step.result
        gathers = [term.detail[0] for term in result.walk() if term.op == "gather"]
        if piece.count is not None or not target.joins_freely or any(any(at.step.views[i].strides) for i in gathers):
            return 1
        return max(target.lanes(result.dtype) // piece.width, 1) if target.vector_bytes > 16 else 1

    def _store_together(self, pixels: Sequence[Cursor], piece: Lanes, known: Known, total: Vec) -> None:
        at, wide = pixels[0], Lanes(piece.axis, total.lanes)
        known = {term: x if x.lanes == 1 else x.shuffle([*range(x.lanes)] * len(pixels)) for term, x in known.items()}
        for term in at.step.result.walk():
            if term.op == "load" and term not in known:
                known[term] = join([pixel.load(term.detail, piece).splat(piece.width) for pixel in pixels])
        result = self._finish(at, wide, known, total)
        if at.stride(0, piece.axis) == 1 and [x.places[0] for x in pixels] == [
            at.places[0] + i for i in range(0, wide.width, piece.width)
        ]:
            at.store(result, wide)
        else:
            for pixel, part in zip(pixels, result.split(piece.width)):
                pixel.store(part, piece)

    def store_piece(self, at: Cursor, piece: Lanes, known: Known, total: Vec) -> None:
        at.store(self._finish(at, piece, known, total), piece)

    def _finish(self, at: Cursor, lanes: Lanes, known: Known, total: Vec) -> Vec:
        return at.finish(lanes, {**known, self.biased: total} if self.biased else known, total)


def _bias_addition(result: Term, varying: frozenset[int]) -> Term | None:
    """The term `total + bias`, if the total has no other use and the bias is the same for all pixels of a tile.

    Only for exact sums: a float sum that starts from a large bias rounds each product at the bias's size.
    """
    uses = [(term, arg) for term in result.walk() for arg in term.args if arg.op == "total"]
    if len(uses) != 1 or uses[0][0].op != "add" or uses[0][1].span.nan:
        return None
    return uses[0][0] if _other(uses[0][0]).reads.isdisjoint(varying) else None


def _other(addition: Term) -> Term:
    return next(arg for arg in addition.args if arg.op != "total")
