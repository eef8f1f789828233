"""The line buffer: rows go in once, and come out as windows, one word in every cycle."""

from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import delay, delay_valid, levels, register, shape_of
from nearfab.accelerator.parts.counting import Loop, look_up
from nearfab.accelerator.streaming.nodes import Buffer
from nearfab.accelerator.streaming.rtl.flow import Piece
from nearfab.accelerator.streaming.rtl.stores import has_room, ram
from nearfab.toolchain.families.fabric import Fabric


@dataclass(frozen=True)
class _Level:
    """One of the nested loops that walk the windows."""

    loop: Loop
    stride: int


class WindowBuffer(Piece[Buffer]):
    """A circular RAM. An output row starts once all of its input rows are in."""

    def __init__(self, node: Buffer, fabric: Fabric) -> None:
        self._fabric = fabric
        super().__init__(node, room=Out(1), go=In(1))

    def elaborate(self, platform: None) -> Module:
        m = Module()
        node, store = self.node, self.node.store
        reading = Signal()
        step = reading & self.go
        walk = self._walk(m, step)
        _, kernel_x, kernel_y, _, _, x, y = (level.loop for level in walk)

        # Rows that no window reads are released before they arrive, which raises the allowance.
        early = int((node.rows_released - node.rows_needed).max(initial=0)) * node.row_words
        written = Signal(levels(store.depth + early) + 1)
        allowed = Signal.like(written, init=node.limit)
        with m.If(self.i.valid):
            m.d.sync += written.eq(written + 1)
        freed = np.diff(node.rows_released, prepend=0) * node.row_words
        released = register(m, look_up(y.count, freed))
        with m.If(delay_valid(m, x.wraps, 1)):
            m.d.sync += allowed.eq(allowed + released)
        m.d.comb += self.room.eq(has_room(m, written, allowed))
        self._start_rows(m, reading, x.wraps)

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

    def _start_rows(self, m: Module, reading: Signal, row_ends: Value) -> None:
        node = self.node
        rows_in = Loop(m, node.size[0], Loop(m, node.row_words, self.i.valid).wraps)
        completed = np.bincount(node.rows_needed - 1, minlength=node.size[0])
        gained = Signal(range(int(completed.max()) + 1))
        m.d.sync += gained.eq(Mux(rows_in.advance, look_up(rows_in.count, completed), 0))

        frames = node.store.depth // (node.size[0] * node.row_words) + 2
        startable = Signal(range(frames * node.positions[0] + 1))
        # The next row is claimed ahead of time, so that no cycle passes between two rows.
        claimed = Signal()
        claim = ~claimed & startable.any()
        idle = ~reading | row_ends
        m.d.sync += [
            startable.eq(startable + gained - claim),
            claimed.eq(claim | claimed & ~idle),
            reading.eq(claimed | ~idle),
        ]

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
        window = self.node.window
        starts = np.arange(position.length) * window.stride[axis] - window.pads[axis]
        places = starts + np.arange(tap.length)[:, None]
        outside = (places < 0) | (places >= self.node.size[axis])
        cases = (
            (tap.count == offset) & position.track(row)
            for offset, row in enumerate(outside)
            if row.any()
        )
        return register(m, reduce(or_, cases, Const(0)))
