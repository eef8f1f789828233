"""The line buffer: rows go in once, and come out as windows, one word in every cycle."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import delay, delay_valid, register, shape_of
from nearfab.accelerator.parts.counting import Loop, balance, look_up
from nearfab.accelerator.streaming.nodes import Buffer
from nearfab.accelerator.streaming.rtl.flow import Piece
from nearfab.accelerator.streaming.rtl.stores import ram
from nearfab.core.integer import Span
from nearfab.toolchain.families.fabric import Fabric


@dataclass(frozen=True)
class _Level:
    """One of the nested loops that walk the windows."""

    loop: Loop
    stride: int


def _income(m: Module, when: Value, amount_less_one: Value) -> Signal:
    """For a `balance`, a cycle later."""
    chosen = Mux(when, amount_less_one, -1)
    income = Signal(chosen.shape(), init=-1)
    m.d.sync += income.eq(chosen)
    return income


class WindowBuffer(Piece[Buffer]):
    """A circular RAM. A window is read as soon as its last pixel is in."""

    def __init__(self, node: Buffer, fabric: Fabric) -> None:
        self._fabric = fabric
        super().__init__(node, room=Out(1), go=In(1))

    def elaborate(self, platform: None) -> Module:
        m = Module()
        node, store = self.node, self.node.store
        waiting = Signal()
        step = ~waiting & self.go
        walk = self._walk(m, step)
        _, kernel_x, kernel_y, _, _, x, y = (level.loop for level in walk)

        written = Signal(range(store.depth))
        with m.If(self.i.valid):
            m.d.sync += written.eq(written + 1)
        m.d.comb += [self.room.eq(self._has_room(m, x, y)), waiting.eq(self._waits(m, x.advance))]

        port = ram(m, store, self._fabric, store.depth, written, self.i.data, self.i.valid)
        stepped = delay_valid(m, step, 1)
        m.d.comb += port.addr.eq(self._address(m, walk, stepped))
        result, valid = port.data, delay_valid(m, stepped, 1)
        if node.pads_axis(0) or node.pads_axis(1):
            outside = [self._outside(m, 0, y, kernel_y), self._outside(m, 1, x, kernel_x)]
            fill = Const(node.fill, shape_of(node.takes.span)).replicate(node.takes.lanes)
            result = register(m, Mux(delay(m, Cat(outside).any(), 1), fill, result))
            valid = delay_valid(m, valid, 1)
        m.d.comb += [self.o.data.eq(result), self.o.valid.eq(valid)]
        return m

    def _walk(self, m: Module, step: Value) -> list[_Level]:
        node, window = self.node, self.node.window
        block = node.words // node.blocks
        walk = []
        for length, stride in (
            (block, 1),
            (window.kernel[1], node.words),
            (window.kernel[0], node.row_words),
            (node.repeats, 0),
            (node.blocks, block),
            (node.positions[1], window.stride[1] * node.words),
            (node.positions[0], window.stride[0] * node.row_words),
        ):
            walk.append(_Level(Loop(m, length, step), stride))
            step = walk[-1].loop.wraps
        return walk

    def _has_room(self, m: Module, x: Loop, y: Loop) -> Value:
        node = self.node
        # Pixels that no window reads are released before they arrive, which raises the allowance.
        last_pixels = node.last_read(0) * node.size[1] + node.last_read(1)[-1]
        early = int((node.rows_released * node.size[1] - last_pixels - 1).max(initial=0))
        span = Span(node.limit - node.store.depth, node.limit + early * node.words)
        freed = np.diff(node.rows_released, prepend=0) * node.row_words
        income = _income(m, x.wraps, look_up(y.count, freed - 1))
        return ~balance(m, span, node.limit, income, self.i.valid)[-1]

    def _waits(self, m: Module, window_ends: Value) -> Value:
        """Counts the windows whose pixels are in, and which have not been read to their end."""
        node = self.node
        column = Loop(m, node.size[1], Loop(m, node.words, self.i.valid).wraps)
        row = Loop(m, node.size[0], column.wraps)
        rows, columns = (
            np.bincount(node.last_read(axis), minlength=node.size[axis]) for axis in (0, 1)
        )
        # One output row keeps pace with an input row. Any further ones come with its last pixel.
        at_end = look_up(row.count, (rows - 1).clip(min=0) * node.positions[1] + columns[-1] - 1)
        gained = Mux(column.last, at_end, look_up(column.count, columns - 1))
        income = _income(m, column.advance & row.track(rows > 0), gained)

        held = node.store.depth // node.row_words + 2
        arrived = np.resize(rows, len(rows) + held).cumsum()
        most = int((arrived[held:] - arrived[:-held]).max() + rows.max()) * node.positions[1]
        # One less than the count, so that its sign is the answer.
        return balance(m, Span(-1, most - 1), -1, income, window_ends)[-1]

    def _address(self, m: Module, walk: list[_Level], stepped: Value) -> Signal:
        """A cycle after each step. The outermost loop that moves decides how far it jumps."""
        node, depth = self.node, self.node.store.depth
        top, left, _, _ = node.window.pads
        address = Signal(range(depth), init=-(top * node.row_words + left * node.words) % depth)
        jumps, travelled = [], 0
        for level in walk:
            jumps.append((level.stride - travelled) % depth)
            travelled += (level.loop.length - 1) * level.stride
        jump: Value = Const((node.size[0] * node.row_words - travelled) % depth)
        for level, distance in zip(walk[::-1], jumps[::-1], strict=True):
            if level.loop.length > 1:
                jump = Mux(level.loop.last, jump, distance)
        jump = register(m, jump)
        with m.If(stepped):
            m.d.sync += address.eq(address + jump)
        return address

    def _outside(self, m: Module, axis: int, position: Loop, tap: Loop) -> Value:
        """A cycle after each step: whether it fell in the padding of this axis."""
        places = self.node.starts(axis) + np.arange(tap.length)[:, None]
        outside = (places < 0) | (places >= self.node.size[axis])
        cases = (
            (tap.count == offset) & position.track(row)
            for offset, row in enumerate(outside)
            if row.any()
        )
        return register(m, reduce(or_, cases, Const(0)))
