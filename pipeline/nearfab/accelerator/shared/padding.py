"""The passes that write a region's padding."""

from collections.abc import Iterator

import numpy as np

from nearfab.accelerator.shared.passes import Pass, Walk, within_loops, zero_rows
from nearfab.accelerator.shared.regions import Region
from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.core.integer import Integers

_UNKNOWN = np.iinfo(np.int64).min


class Padding:
    """Writes the padding round a region, unless an earlier region has left it there."""

    def __init__(self, spec: EngineSpec, words: int) -> None:
        self._spec = spec
        self._known = np.full(words, _UNKNOWN)

    def around(self, region: Region, layer: str) -> Iterator[Pass]:
        inside, rows, gap = region.inside, region.rows, region.gap
        edge = gap * region.reads_gap
        blocks = [
            (region.address(rows.start) - edge, min(rows.stop, 0) - rows.start),
            (
                region.address(max(inside.stop, rows.start)),
                rows.stop - max(inside.stop, rows.start),
            ),
        ]
        for start, lines in blocks:
            yield from self._fill(region, layer, start, region.row_words, lines)
        if edge:
            start = region.address(inside.start if inside else rows.stop) - gap
            yield from self._fill(region, layer, start, gap, len(inside) + 1)

    def overwrite(self, region: Region, rows: range) -> None:
        """Notes that these rows now hold values."""
        where = self._addresses(region, region.address(rows.start), region.used_words, len(rows))
        self._known[where] = _UNKNOWN

    @staticmethod
    def _addresses(region: Region, start: int, words: int, lines: int) -> Integers:
        return start + np.arange(words) + np.arange(lines)[:, None] * region.row_words

    def _fill(
        self, region: Region, layer: str, start: int, words: int, lines: int
    ) -> Iterator[Pass]:
        spec, where = self._spec, self._addresses(region, start, words, lines)
        stored = region.map.fill + region.map.offset(spec.widths)
        if (self._known[where] == stored).all():
            return
        self._known[where] = stored
        whole, rest = divmod(words, spec.tile_words)
        for first, columns, count in ((0, whole, spec.tile_words), (words - rest, 1, rest)):
            if columns and count:
                yield from within_loops(
                    spec,
                    Pass(
                        layer,
                        zero_rows(spec, spec.finish_steps),
                        columns=columns,
                        lines=lines,
                        writes=Walk(start + first, count, region.row_words),
                        words=count,
                        bias=np.full(spec.units, region.map.fill),
                        shifts=np.zeros(spec.units, np.int64),
                        span=region.map.span,
                        offset=region.map.span.signed,
                    ),
                )
