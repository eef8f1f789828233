"""Nodes that empty queues: those that make one map of several, and the core's outlet."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Generic, TypeVar

import numpy as np
from amaranth.hdl import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import (
    Term,
    add_up,
    delay_valid,
    register,
    resized,
    shape_of,
)
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.streaming.nodes import Join, Merge, Outlet, Reader, Scale
from nearfab.accelerator.streaming.rtl.flow import flow, lanes_of

R = TypeVar("R", bound=Reader)


class QueueReader(wiring.Component, Generic[R]):
    def __init__(self, node: R) -> None:
        self.node = node
        ports = {f"i{n}": In(stream.Signature(w.bits)) for n, w in enumerate(node.sources)}
        super().__init__({**ports, "go": In(1), "o": Out(flow(node.gives))})
        self.inputs = [getattr(self, name) for name in ports]

    @property
    def _lanes(self) -> list[list[Value]]:
        """By queue."""
        pairs = zip(self.node.sources, self.inputs, strict=True)
        return [lanes_of(word, source.payload) for word, source in pairs]


class _InStep(QueueReader[R]):
    """Takes a word from every queue at once."""

    def elaborate(self, platform: None) -> Module:
        m = Module()
        node = self.node
        step = self.go & Cat(source.valid for source in self.inputs).all()
        m.d.comb += [source.ready.eq(step) for source in self.inputs]
        for result, *values in zip(lanes_of(node.gives, self.o.data), *self._lanes, strict=True):
            pairs = zip(values, node.sources, strict=True)
            operands = [Term(register(m, value), word.span, time=1) for value, word in pairs]
            total = add_up(m, self._terms(m, operands))
            m.d.comb += result.eq(total.value)
        assert total.time <= node.latency, "the timing model would size stores too small"
        m.d.comb += self.o.valid.eq(delay_valid(m, step, total.time))
        return m

    def _terms(self, m: Module, operands: Sequence[Term]) -> list[Term]:
        raise NotImplementedError


class Joiner(_InStep[Join]):
    def _terms(self, m: Module, operands: Sequence[Term]) -> list[Term]:
        pairs = zip(operands, self.node.shifts, strict=True)
        return [replace(operand, shift=shift) for operand, shift in pairs]


class Scaler(_InStep[Scale]):
    def _terms(self, m: Module, operands: Sequence[Term]) -> list[Term]:
        first, second = operands
        width, sign = len(first.value), len(second.value) - 1 if second.span.signed else None
        rows = (register(m, first.value & bit.replicate(width), first.span) for bit in second.value)
        return [
            Term(row, first.span, first.time + 1, place, negative=place == sign)
            for place, row in enumerate(rows)
        ]


class Merger(QueueReader[Merge]):
    def elaborate(self, platform: None) -> Module:
        m = Module()
        node, lanes = self.node, self.node.takes.lanes
        words = np.array(node.channels) // lanes
        turns = np.repeat(np.arange(len(words)), words)
        places = np.concatenate([np.arange(count) for count in words])
        step = Signal()
        slot = Loop(m, len(turns), step)
        offered, choices = [], []
        for at, (source, values) in enumerate(zip(self.inputs, self._lanes, strict=True)):
            pieces, turn = len(values) // lanes, turns == at
            offered.append(slot.track(turn) & source.valid)
            finishes = slot.track(turn & (places % pieces == pieces - 1))
            m.d.comb += source.ready.eq(finishes & self.go)
            shifted = [value.shift_left(node.shifts[at]) for value in values]
            word = Cat(resized(value, node.takes.span.bits) for value in shifted)
            for piece in range(pieces):
                chosen = slot.track(turn & (places % pieces == piece)).replicate(node.takes.bits)
                choices.append(chosen & word.word_select(piece, node.takes.bits))
        m.d.comb += [
            step.eq(self.go & Cat(offered).any()),
            self.o.data.eq(register(m, reduce(or_, choices))),
            self.o.valid.eq(delay_valid(m, step, node.latency)),
        ]
        return m


class LogitOutlet(wiring.Component):
    def __init__(self, node: Outlet) -> None:
        self._unit = node
        words, logits = map(stream.Signature, (node.sources[0].bits, shape_of(node.takes.span)))
        super().__init__({"i": In(words), "o": Out(logits), "last": Out(1)})
        self.inputs = [self.i]

    def elaborate(self, platform: None) -> Module:
        m = Module()
        taken = self.o.valid & self.o.ready
        lane = Loop(m, self._unit.sources[0].lanes, taken)
        m.d.comb += [
            self.o.valid.eq(self.i.valid),
            self.o.payload.eq(self.i.payload.word_select(lane.count, len(self.o.payload))),
            self.last.eq(Loop(m, self._unit.cycles, taken).last),
            self.i.ready.eq(self.o.ready & lane.last),
        ]
        return m
