"""Nodes that empty queues: the adder at the end of a skip connection, and the core's outlet."""

from amaranth.hdl import Cat, Module
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import Term, add_up, delay_valid, register, shape_of
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.streaming.nodes import Join, Outlet
from nearfab.accelerator.streaming.rtl.flow import flow, lanes_of


class Joiner(wiring.Component):
    def __init__(self, node: Join) -> None:
        self._unit = node
        ports = {f"i{n}": In(stream.Signature(w.bits)) for n, w in enumerate(node.addends)}
        super().__init__({**ports, "go": In(1), "o": Out(flow(node.gives))})
        self.inputs = [getattr(self, name) for name in ports]

    def elaborate(self, platform: None) -> Module:
        m = Module()
        node = self._unit
        step = self.go & Cat(source.valid for source in self.inputs).all()
        m.d.comb += [source.ready.eq(step) for source in self.inputs]
        for lane, result in enumerate(lanes_of(node.gives, self.o.data)):
            terms = (
                Term(register(m, lanes_of(word, source.payload)[lane]), word.span, 1, shift)
                for source, word, shift in zip(self.inputs, node.addends, node.shifts, strict=True)
            )
            m.d.comb += result.eq(add_up(m, terms).value)
        m.d.comb += self.o.valid.eq(delay_valid(m, step, node.latency))
        return m


class LogitOutlet(wiring.Component):
    def __init__(self, node: Outlet) -> None:
        self._unit = node
        words, logits = map(stream.Signature, (node.takes.bits, shape_of(node.takes.span)))
        super().__init__({"i": In(words), "o": Out(logits), "last": Out(1)})
        self.inputs = [self.i]

    def elaborate(self, platform: None) -> Module:
        m = Module()
        taken = self.o.valid & self.o.ready
        lane = Loop(m, self._unit.takes.lanes, taken)
        m.d.comb += [
            self.o.valid.eq(self.i.valid),
            self.o.payload.eq(self.i.payload.word_select(lane.count, len(self.o.payload))),
            self.last.eq(Loop(m, self._unit.classes, taken).last),
            self.i.ready.eq(self.o.ready & lane.last),
        ]
        return m
