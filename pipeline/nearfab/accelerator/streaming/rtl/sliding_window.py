"""Nodes that regroup or pool words as they pass, at any pace up to one a cycle."""

import numpy as np
from amaranth.hdl import Cat, Module, Mux, Signal, Value

from nearfab.accelerator.parts.arithmetic import Term, add_up, delay_valid, levels, register
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.streaming.nodes import Gather, PoolSlide, Slide
from nearfab.accelerator.streaming.rtl.flow import Piece, lanes_of
from nearfab.accelerator.streaming.rtl.stores import delay_line
from nearfab.toolchain.families.fabric import Fabric


class Gatherer(Piece[Gather]):
    def elaborate(self, platform: None) -> Module:
        m = Module()
        node = self.node
        gathered = Signal(node.gives.bits, reset_less=True)
        with m.If(self.i.valid):
            m.d.sync += gathered.eq(Cat(gathered[node.takes.bits :], self.i.data))
        m.d.comb += self.o.data.eq(gathered)
        m.d.sync += self.o.valid.eq(Loop(m, node.lanes // node.takes.lanes, self.i.valid).wraps)
        return m


class Slider(Piece[Slide]):
    def __init__(self, node: Slide, fabric: Fabric) -> None:
        self._fabric = fabric
        super().__init__(node)

    def elaborate(self, platform: None) -> Module:
        m = Module()
        node = self.node
        place = Loop(m, node.length, Loop(m, node.words, self.i.valid).wraps)
        places = np.arange(node.length)
        if not isinstance(node, PoolSlide):
            result = self._window(m)
        elif node.overlaps:
            result = self._pool_window(m, node)
        else:
            result = self._pool_running(m, node, place.track(places % node.stride == 0))
        complete = self.i.valid & place.track(np.isin(places, node.ends))
        m.d.comb += [
            self.o.data.eq(result),
            self.o.valid.eq(delay_valid(m, complete, node.latency)),
        ]
        return m

    def _window(self, m: Module) -> Value:
        node = self.node
        if node.kernel == 1:
            return self.i.data
        window = Signal(node.kernel * node.takes.bits)
        newer = window[node.takes.bits :]
        older = delay_line(m, node.store, self._fabric, newer, self.i.valid)
        m.d.comb += window.eq(Cat(older, self.i.data))
        return window

    def _pool_window(self, m: Module, node: PoolSlide) -> Value:
        span, lanes = node.takes.span, node.takes.lanes
        window = lanes_of(node.takes, self._window(m))
        results = []
        for lane in range(lanes):
            values = window[lane::lanes]
            if node.summing:
                values = [add_up(m, (Term(value, span) for value in values)).value]
            for _ in range(levels(len(values))):
                pairs = (values[at : at + 2] for at in range(0, len(values), 2))
                values = [register(m, _largest(*pair)) for pair in pairs]
            results += values
        return Cat(results)

    def _pool_running(self, m: Module, node: PoolSlide, starts: Value) -> Value:
        running = Signal(node.gives.bits)
        so_far = delay_line(m, node.store, self._fabric, running, self.i.valid)
        olds, results = (lanes_of(node.gives, word) for word in (so_far, running))
        for new, old, result in zip(lanes_of(node.takes, self.i.data), olds, results, strict=True):
            if node.summing:
                m.d.comb += result.eq(Mux(starts, new, old + new))
            else:
                m.d.comb += result.eq(Mux(starts | (new > old), new, old))
        # A line one word long is itself the register that holds the result.
        return so_far if node.words == 1 else register(m, running)


def _largest(first: Value, second: Value | None = None) -> Value:
    return first if second is None else Mux(first > second, first, second)
