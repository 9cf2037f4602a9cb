"""What running a chain of steps in bands saves, and the height of band that saves most."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from strop.codegen.bands.chain import Chain, Link
from strop.ir import Dim
from strop.ir.dims import estimate, product
from strop.kernels.step import Buffer, Step
from strop.settings import Settings
from strop.simd.target import Target

CALL_CYCLES = 300  # of one step on one band: the call, and a partly used tile
SPILL_CYCLES = 1 / 14  # for each byte that is written and read back past the second-level cache
LAST_CACHE = 8 << 20  # bytes of a tensor beyond which it goes to main memory, at three times that cost
RELOAD_CYCLES = 1 / 32  # for each byte of weights that every band must fetch again
WASTED_PIXELS = 3  # in the last tile of a band
WHOLE_TILES = 24  # rows that most matrix tiles divide
FORCED_BAND = 3  # rows, so that even a small test has many bands


@dataclass
class BandCosts:
    target: Target
    threads: int
    typical: Mapping[str, int]
    settings: Settings
    known: dict[int, float] = field(default_factory=dict)  # the cycles of steps, by identity

    def estimate(self, dim: Dim) -> int:
        return estimate(dim, self.typical)

    def spills(self, step: Step) -> bool:
        """Whether a chain that keeps its result in cache might gain."""
        buffer = step.views[0].buffer
        return self.settings.forces("bands") or self._spill_cycles(self.estimate(buffer.nbytes if buffer else 0), 1) > 0

    def tune(self, chain: Chain) -> float:
        """Choose the band's height, and return the cycles that the chain should save."""
        if self.settings.forces("bands"):
            chain.band = FORCED_BAND
            return len(chain.links) ** 2
        last, room, row_buffers = chain.links[-1], self.target.l2_bytes, chain.row_buffers.values()
        rows, images = self.estimate(last.rows), max(self.estimate(product(last.images)), 1)
        shared, streamed = self._bytes_outside(chain)
        halos = sum(self.estimate(row_buffer.nbytes(0)) for row_buffer in row_buffers)
        per_row = streamed / max(rows, 1) + sum(self.estimate(each.nbytes(1) - each.nbytes(0)) for each in row_buffers)
        if halos + per_row > room:
            return -1.0
        reloads = shared + halos + per_row > room
        kept, reloaded = (0, shared) if reloads else (shared, 0)  # bytes of weights
        chain.band = int(max((room * 0.6 - halos - kept) // max(per_row, 1), 1))
        products = [link for link in chain.links if link.step.weights]
        chain.follows_width = all(self._pixels_in_row(link) >= 4 for link in products)
        if not chain.follows_width:  # a band must then hold whole tiles
            chain.band = max(min(chain.band, rows) // WHOLE_TILES * WHOLE_TILES, WHOLE_TILES)
        row_costs = {link: self._cycles(link.step) / images / max(self.estimate(link.rows), 1) for link in products}
        each_band = halos / 24 + CALL_CYCLES * len(chain.links) + reloaded * RELOAD_CYCLES
        each_band += sum(WASTED_PIXELS * cost / max(self._pixels_in_row(link), 1) for link, cost in row_costs.items())
        repeated = sum(max(int(link.reach.high - link.reach.low), 0) * cost for link, cost in row_costs.items())
        saved = sum(self._spill_cycles(self.estimate(buffer.nbytes), images) for buffer in chain.row_buffers)
        bands = -(-rows // chain.band) + self.threads - 1
        return images * (saved - bands * each_band - repeated * (self.threads - 1))

    def _cycles(self, step: Step) -> float:
        if id(step) not in self.known:
            self.known[id(step)] = step.kernel.cycles(replace(step.merged(), typical=self.typical), self.target)
        return self.known[id(step)]

    def _pixels_in_row(self, link: Link) -> int:
        """How many pixels in one of the link's rows share weights."""
        step, weights = link.step, link.step.weights
        assert weights
        axes = [axis for axis in range(link.axis + 1, len(step.space) - 1) if weights.strides[axis] == 0]
        return self.estimate(product(step.space[axis] for axis in axes))

    def _spill_cycles(self, nbytes: int, images: int) -> float:
        share = min(max(2 * nbytes / (self.target.l2_bytes * self.threads) - 0.3, 0), 1)
        return nbytes / images * SPILL_CYCLES * (3 if nbytes > LAST_CACHE else share)

    def _bytes_outside(self, chain: Chain) -> tuple[float, float]:
        """The bytes that one image touches besides the row buffers: those that every row shares, and the rest."""
        shared: dict[Buffer, float] = {}
        streamed: dict[Buffer, float] = {}
        for link in chain.links:
            for view in link.step.views:
                if view.buffer and view.buffer not in chain.row_buffers:
                    images = product(link.step.space[axis] for axis in link.image_axes if view.strides[axis] != 0)
                    size = self.estimate(view.buffer.nbytes) / max(self.estimate(images), 1)
                    (shared if view.strides[link.axis] == 0 else streamed)[view.buffer] = size
        return sum(shared.values()), sum(streamed.values())
