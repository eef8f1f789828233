"""Nodes that regroup or pool words as they pass, at any pace up to one a cycle."""

import numpy as np
from amaranth.hdl import Cat, Module, Mux, Signal, Value

from nearfab.accelerator.parts.arithmetic import (
    Term,
    add_up,
    delay_valid,
    levels,
    register,
    resized,
)
from nearfab.accelerator.parts.counting import Loop, one_ahead
from nearfab.accelerator.streaming.nodes import Gather, PoolSlide, PoolTiles, Slide
from nearfab.accelerator.streaming.rtl.flow import Piece, lanes_of
from nearfab.accelerator.streaming.rtl.stores import delay_line, ram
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
        m.d.comb += running.eq(_pooled(node, self.i.data, so_far, starts))
        # A line one word long is itself the register that holds the result.
        return so_far if node.words == 1 else register(m, running)


class TilePooler(Piece[PoolTiles]):
    def __init__(self, node: PoolTiles, fabric: Fabric) -> None:
        self._fabric = fabric
        super().__init__(node)

    def elaborate(self, platform: None) -> Module:
        m = Module()
        node, store, valid = self.node, self.node.store, self.i.valid
        # The counters run a word ahead, to fetch its running result in time.
        early = one_ahead(m, valid)
        word = Loop(m, node.words, early)
        across = Loop(m, node.kernel[1], word.wraps)
        column = Loop(m, node.columns, across.wraps)
        down = Loop(m, node.kernel[0], column.wraps)
        ahead, place = Cat(word.count, column.count), Signal(range(store.depth), reset_less=True)
        starts, ends, running = Signal(), Signal(), Signal(store.width)
        with m.If(early):
            m.d.sync += [
                place.eq(ahead),
                starts.eq((across.count == 0) & (down.count == 0)),
                ends.eq(across.last & down.last),
            ]
        port = ram(m, store, self._fabric, store.depth, place, running, valid)
        m.d.comb += [
            port.addr.eq(ahead),
            port.en.eq(early),
            running.eq(_pooled(node, self.i.data, port.data, starts)),
            self.o.data.eq(register(m, running)),
            self.o.valid.eq(delay_valid(m, valid & ends, 1)),
        ]
        return m


def _pooled(node: PoolSlide | PoolTiles, word: Value, so_far: Value, starts: Value) -> Value:
    """The running results, with this word taken in."""
    pairs = zip(lanes_of(node.takes, word), lanes_of(node.gives, so_far), strict=True)
    results = (
        Mux(starts, new, old + new) if node.summing else Mux(starts | (new > old), new, old)
        for new, old in pairs
    )
    return Cat(resized(result, node.gives.span.bits) for result in results)


def _largest(first: Value, second: Value | None = None) -> Value:
    return first if second is None else Mux(first > second, first, second)
