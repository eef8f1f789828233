"""The accelerator: a plan's engines, wired together behind an AXI4-Stream face."""

from __future__ import annotations

from dataclasses import dataclass, field

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import wiring

from nearfab.accelerator.parts.arithmetic import register
from nearfab.accelerator.parts.axi import axi_ports
from nearfab.accelerator.streaming import nodes
from nearfab.accelerator.streaming.engines import Engine
from nearfab.accelerator.streaming.multiply import Multiply
from nearfab.accelerator.streaming.rtl.buffer import WindowBuffer
from nearfab.accelerator.streaming.rtl.finish import Divider, Finisher, TableLookUp
from nearfab.accelerator.streaming.rtl.flow import flow
from nearfab.accelerator.streaming.rtl.multiply import Multiplier
from nearfab.accelerator.streaming.rtl.readers import (
    Joiner,
    LogitOutlet,
    Merger,
    QueueReader,
    Scaler,
)
from nearfab.accelerator.streaming.rtl.sliding_window import Gatherer, Slider, TilePooler
from nearfab.accelerator.streaming.rtl.stores import WordQueue
from nearfab.core.integer import Span
from nearfab.core.network import INPUT
from nearfab.core.ports import CorePorts
from nearfab.toolchain.families.fabric import Fabric


def component(node: nodes.Node, fabric: Fabric) -> wiring.Component:
    match node:
        case nodes.Gather():
            return Gatherer(node)
        case nodes.Buffer():
            return WindowBuffer(node, fabric)
        case nodes.Queue():
            return WordQueue(node, fabric)
        case nodes.Slide():
            return Slider(node, fabric)
        case nodes.PoolTiles():
            return TilePooler(node, fabric)
        case Multiply():
            return Multiplier(node)
        case nodes.Divide():
            return Divider(node)
        case nodes.Finish():
            return Finisher(node)
        case nodes.Join():
            return Joiner(node)
        case nodes.Scale():
            return Scaler(node)
        case nodes.Merge():
            return Merger(node)
        case nodes.LookUp():
            return TableLookUp(node)
        case nodes.Outlet():
            return LogitOutlet(node)
    raise NotImplementedError(type(node).__name__)


@dataclass
class _Sender:
    """A node that can wait, and the stores that its words may reach."""

    go: Signal
    rooms: list[Signal] = field(default_factory=list)


class Core(wiring.Component):
    """`core.ports` describes the interface."""

    def __init__(
        self, engines: list[Engine], ports: CorePorts, samples: Span, fabric: Fabric
    ) -> None:
        self._engines, self.ports, self._samples, self._fabric = engines, ports, samples, fabric
        super().__init__(axi_ports(ports))

    def elaborate(self, platform: None) -> Module:
        m = Module()
        senders = [_Sender(self.s_axis_tready)]
        outputs = {INPUT: (self._pixels(m), senders[0])}

        def extend(source: tuple, node: nodes.Node, name: str, *others: tuple) -> tuple:
            words, sender = source
            part = m.submodules[name] = component(node, self._fabric)
            ports = part.signature.members
            sources = [words, *(other for other, _ in others)]
            inputs = part.inputs if isinstance(part, QueueReader | LogitOutlet) else [part.i]
            for upstream, port in zip(sources, inputs, strict=True):
                wiring.connect(m, upstream, port)
            if "room" in ports:
                sender.rooms.append(part.room)
            if "go" in ports:
                senders.append(sender := _Sender(part.go))
            return (part if isinstance(part, LogitOutlet) else part.o), sender

        # Layer names are users' text, so the Verilog only numbers them.
        for number, engine in enumerate(self._engines):
            names = (
                f"layer{number}_{at}_{type(node).__name__.lower()}"
                for at, node in enumerate(engine.nodes)
            )
            ends = []
            for source, branch in zip(engine.inputs, engine.branches, strict=True):
                ends.append(outputs[source])
                for node in branch:
                    ends[-1] = extend(ends[-1], node, next(names))
            for node in engine.trunk:
                ends = [extend(ends[0], node, next(names), *ends[1:])]
            outputs[engine.name] = ends[0]

        for sender in senders:
            m.d.sync += sender.go.eq(Cat(sender.rooms).all())
        outlet, _ = ends[0]
        m.d.comb += [
            self.m_axis_tdata.eq(outlet.o.payload),
            self.m_axis_tvalid.eq(outlet.o.valid),
            self.m_axis_tlast.eq(outlet.last),
            outlet.o.ready.eq(self.m_axis_tready),
        ]
        return m

    def _pixels(self, m: Module) -> wiring.PureInterface:
        word = nodes.Word(self._samples, self.ports.shape[2])
        pixels = flow(word).create()
        samples = (
            self.s_axis_tdata.word_select(lane, 8 * self.ports.sample_bytes)[: word.span.bits]
            for lane in range(word.lanes)
        )
        m.d.comb += pixels.data.eq(register(m, Cat(samples)))
        m.d.sync += pixels.valid.eq(self.s_axis_tvalid & self.s_axis_tready)
        return pixels
