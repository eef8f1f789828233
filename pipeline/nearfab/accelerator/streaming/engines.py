"""One engine for each layer: the ways to fold it, and the nodes that a folding needs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_never

import numpy as np
from pydantic import PositiveInt

from nearfab.accelerator.streaming.multiply import Multiply
from nearfab.accelerator.streaming.nodes import (
    Buffer,
    Divide,
    Finish,
    Gather,
    Join,
    LookUp,
    Merge,
    Node,
    PoolSlide,
    PoolTiles,
    Queue,
    Scale,
    Slide,
    Word,
    reach,
    reaches_padding,
)
from nearfab.core.integer import (
    IntegerAdd,
    IntegerBorderAverage,
    IntegerConcat,
    IntegerConv,
    IntegerLayer,
    IntegerNetwork,
    IntegerPool,
    IntegerProduct,
    IntegerTable,
)
from nearfab.core.network import INPUT, Conv, Pair, Window, window_of
from nearfab.core.settings.section import Section
from nearfab.toolchain.families.fabric import Fabric

MOST_MULTIPLIERS = 1 << 14
"""In one engine: more than any chip that nearfab knows could hold."""


class Folding(Section):
    lanes: PositiveInt
    """Input channels a cycle: a multiple of the lanes that the layer before gives."""
    outputs: PositiveInt = 1
    """Units a cycle. For a conv without groups, it need not divide the number of units."""
    whole_rows: bool = False
    """Read a whole row of the kernel each cycle."""
    whole_columns: bool = False
    """Read a whole column of the kernel each cycle."""


@dataclass(frozen=True, eq=False)
class Engine:
    name: str
    inputs: tuple[str, ...]
    branches: tuple[list[Node], ...]
    """What each input passes through before the trunk."""
    trunk: list[Node]

    @property
    def nodes(self) -> list[Node]:
        return [*itertools.chain(*self.branches), *self.trunk]

    @property
    def cycles(self) -> int:
        return max(node.cycles for node in self.nodes)

    @property
    def multiplies(self) -> list[Multiply]:
        return [node for node in self.trunk if isinstance(node, Multiply)]

    @property
    def gives(self) -> Word:
        return self.trunk[-1].gives


@dataclass(frozen=True, eq=False)
class Workload:
    """A layer's work, less the rows and columns that no later layer reads."""

    step: IntegerLayer
    sizes: tuple[Pair, ...]
    channels: tuple[int, ...]
    """Both are of each input, as it arrives."""
    positions: Pair
    dense: bool
    """Its input is then one pixel of many channels."""

    def foldings(self) -> Iterator[Folding]:
        layer, channels = self.step.layer, math.gcd(*self.channels)
        if not isinstance(layer, Conv):
            yield from (Folding(lanes=lanes) for lanes in _divisors(channels))
            return
        inputs, units = channels // layer.groups, layer.units // layer.groups
        shapes = [(groups * inputs, groups * units) for groups in _divisors(layer.groups)[1:]]
        evenly = {-(-units // folds) for folds in range(1, units + 1)}
        outputs = sorted(evenly) if layer.groups == 1 else _divisors(units)
        shapes += itertools.product(_divisors(inputs), outputs)
        tall, wide = ([False, True] if size > 1 else [False] for size in self._window.kernel)
        for (lanes, count), columns, rows in itertools.product(shapes, tall, wide):
            if min(lanes, inputs) * count <= MOST_MULTIPLIERS:
                yield Folding(lanes=lanes, outputs=count, whole_rows=rows, whole_columns=columns)

    def accepts(self, lanes: int, arriving: list[int]) -> bool:
        """Words can be joined into wider ones. Only a concatenation can also cut them."""
        return isinstance(self.step, IntegerConcat) or lanes % math.lcm(*arriving) == 0

    def engine(self, folding: Folding, arriving: list[int], fabric: Fabric) -> Engine:
        """`arriving` has the lanes of each input."""
        step, chains = self.step, []
        for grid, lanes, size, channels in zip(
            step.inputs, arriving, self.sizes, self.channels, strict=True
        ):
            word = Word(grid.span, math.lcm(lanes, folding.lanes))
            gather: list[Node] = [Gather(Word(grid.span, lanes), word.lanes)] * (word.lanes > lanes)
            chains.append(_Chain(word, size, channels // word.lanes, gather))
        total = Word(step.tail.total, folding.lanes)
        trunk: list[Node]
        match step:
            case IntegerConv():
                trunk = self._conv(step, chains[0], folding, fabric)
            case IntegerPool() | IntegerBorderAverage():
                trunk = self._pool(step, chains[0])
            case IntegerTable():
                trunk = [LookUp(chains[0].crop(self.positions).word, step)]
            case IntegerAdd() if len(chains) == 1:
                trunk = []
                chains[0].crop(self.positions)
            case IntegerAdd():
                trunk = [Join(total, *self._queued(chains), step.shifts)]
            case IntegerConcat():
                trunk = [Merge(total, *self._queued(chains), step.shifts)]
            case IntegerProduct():
                chains[1].broadcast(self.positions)
                trunk = [Scale(total, *self._queued(chains))]
            case _:
                assert_never(step)
        totals = trunk[-1].gives if trunk else chains[0].word
        trunk.append(Finish(totals, step.tail))
        branches = tuple(chain.nodes for chain in chains)
        return Engine(step.layer.name, step.layer.inputs, branches, trunk)

    @property
    def _window(self) -> Window:
        layer = self.step.layer
        return _POINT if self.dense else window_of(layer)

    def _conv(
        self, step: IntegerConv, chain: _Chain, folding: Folding, fabric: Fabric
    ) -> list[Node]:
        conv, window = step.layer, self._window
        whole = [
            asked or (window.kernel[axis] == 1 and not chain.pads(window, axis, self.positions))
            for axis, asked in enumerate((folding.whole_columns, folding.whole_rows))
        ]
        chain.pad(window, self.positions, whole, fill=0)
        for axis in (0, 1):
            if whole[axis]:
                chain.slide(window, axis, self.positions)
        rest = _without_axes(window, whole)
        groups = max(folding.lanes * conv.groups // self.channels[0], 1)
        blocks = conv.groups // groups
        repeats = -(-conv.units // (blocks * folding.outputs))
        if repeats > 1 or not all(whole):
            chain.add(
                Buffer(chain.word, chain.size, chain.words, rest, self.positions, blocks, repeats)
            )
        steps = rest.area * chain.words // blocks
        positions = self.positions[0] * self.positions[1]
        stacked = (window.kernel[0] // rest.kernel[0], window.kernel[1] // rest.kernel[1])
        return [
            Multiply(chain.word, step, fabric, folding.outputs, groups, stacked, steps, positions)
        ]

    def _pool(self, step: IntegerPool | IntegerBorderAverage, chain: _Chain) -> list[Node]:
        summing = step.layer.kind == "average"
        fill = 0 if summing else chain.word.span.low
        chain.pad(self._window, self.positions, [True, True], fill)
        chain.pool(self._window, self.positions, summing)
        if isinstance(step, IntegerBorderAverage):
            areas = self._window.areas(*self.sizes[0])[: self.positions[0], : self.positions[1]]
            multipliers = np.vectorize(step.multiplier)(areas)
        elif step.multiplier > 1:
            multipliers = np.array([[step.multiplier]])
        else:
            return []
        return [Divide(chain.word, step, multipliers, chain.words)]

    def _queued(self, chains: list[_Chain]) -> tuple[tuple[Word, ...], tuple[int, ...], int]:
        """Ends each chain in a queue, and describes the queues to their Reader."""
        for chain in chains:
            chain.add(Queue(chain.crop(self.positions).word))
        return tuple(chain.word for chain in chains), self.channels, math.prod(self.positions)


def workloads(model: IntegerNetwork) -> list[Workload]:
    """Layers that the logits do not depend on are left out."""
    shapes = model.network.shapes
    last = model.layers[-1].layer.name
    needed: dict[str, Pair] = {INPUT: shapes[INPUT][:2], last: shapes[last][:2]}
    for layer in reversed(model.network.layers):
        window = window_of(layer)
        for name in layer.inputs if layer.name in needed else ():
            rows, columns = (
                max(min(read, shapes[name][axis]), needed.get(name, (1, 1))[axis])
                for axis in (0, 1)
                for read in [reach(window, axis, needed[layer.name][axis]) - window.pads[axis]]
            )
            needed[name] = (rows, columns)

    found = []
    for step in model.layers:
        layer = step.layer
        if layer.name in needed:
            shape = shapes[layer.inputs[0]]
            if isinstance(layer, Conv) and layer.is_dense(shape):
                found.append(Workload(step, ((1, 1),), (math.prod(shape),), (1, 1), True))
            else:
                sizes = tuple(needed[name] for name in layer.inputs)
                channels = tuple(shapes[name][2] for name in layer.inputs)
                found.append(Workload(step, sizes, channels, needed[layer.name], False))
    return found


_POINT = Window((1, 1))


@dataclass
class _Chain:
    """Nodes in a row, and the map that leaves the last."""

    word: Word
    size: Pair
    words: int
    nodes: list[Node]

    def add(self, node: Node) -> None:
        self.nodes.append(node)
        self.word = node.gives

    def pads(self, window: Window, axis: int, positions: Pair) -> bool:
        return reaches_padding(window, axis, self.size[axis], positions[axis])

    def pad(self, window: Window, positions: Pair, axes: list[bool], fill: int) -> None:
        """A Slide cannot make up words, so a Buffer writes out the padding that it needs."""
        padded = [axes[axis] and self.pads(window, axis, positions) for axis in (0, 1)]
        if any(padded):
            rows, columns = (
                reach(window, axis, positions[axis]) if padded[axis] else self.size[axis]
                for axis in (0, 1)
            )
            border = Window(
                (1, 1), pads=(window.pads[0] * padded[0], window.pads[1] * padded[1], 0, 0)
            )
            self.add(Buffer(self.word, self.size, self.words, border, (rows, columns), fill=fill))
            self.size = (rows, columns)

    def pool(self, window: Window, positions: Pair, summing: bool) -> None:
        sides = zip(window.kernel, window.stride, positions, self.size, strict=True)
        if self.words > 1 and all(
            kernel > 1 and kernel * count == length and (stride == kernel or count == 1)
            for kernel, stride, count, length in sides
        ):
            self.add(PoolTiles(self.word, window.kernel, positions[1], self.words, summing))
            self.size = positions
        else:
            # Along the rows first, which shortens the lines that the second pass keeps.
            for axis in (1, 0):
                self.slide(window, axis, positions, summing)

    def crop(self, size: Pair) -> _Chain:
        for axis in (0, 1):
            self.slide(_POINT, axis, size)
        return self

    def broadcast(self, size: Pair) -> None:
        """Repeats a map of one pixel, with a window that never moves."""
        if self.size == (1, 1) != size:
            self.add(Buffer(self.word, self.size, self.words, Window((1, 1), (0, 0)), size))
            self.size = size

    def slide(
        self, window: Window, axis: int, positions: Pair, summing: bool | None = None
    ) -> None:
        kernel, count = window.kernel[axis], positions[axis]
        if kernel == 1 and count == self.size[axis]:
            return
        words = self.words * (self.size[1] if axis == 0 else 1)
        geometry = (self.word, axis, self.size[axis], words, kernel, window.stride[axis], count)
        pools = summing is not None and kernel > 1
        self.add(PoolSlide(*geometry, bool(summing)) if pools else Slide(*geometry))
        self.size = (count, self.size[1]) if axis == 0 else (self.size[0], count)


def _without_axes(window: Window, done: list[bool]) -> Window:
    rows, columns = (_POINT if axis_done else window for axis_done in done)
    return Window(
        (rows.kernel[0], columns.kernel[1]),
        (rows.stride[0], columns.stride[1]),
        (rows.pads[0], columns.pads[1], 0, 0),
    )


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
