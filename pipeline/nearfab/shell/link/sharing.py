"""Lets the camera have the core, until a host asks for it."""

from dataclasses import dataclass

from amaranth import Cat, Const, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.board import protocol
from nearfab.shell.answer.answer import Answer
from nearfab.shell.answer.table import AnswerSpec
from nearfab.shell.camera.camera import Camera

_STATUS_BITS = 8 * (protocol.CAMERA_STATUS_BYTES - protocol.CAMERA_STATUS_START)


@dataclass(frozen=True)
class CoreWires:
    """The core's ports, without their prefixes."""

    rst: Signal
    s_axis_tdata: Signal
    s_axis_tvalid: Signal
    s_axis_tready: Signal
    m_axis_tdata: Signal
    m_axis_tvalid: Signal
    m_axis_tready: Signal
    m_axis_tlast: Signal

    @classmethod
    def of(cls, link: wiring.Component) -> "CoreWires":
        return cls(*(getattr(link, f"core_{name}") for name in cls.__annotations__))


class Sharing(wiring.Component):
    """`host` looks like the core to a session, but takes nothing until `wanted` has been high.

    From then until `released`, the camera stands still or serves `capture`. The core is reset at
    each change of hands. The camera does not start before the weights are `loaded`.
    """

    def __init__(self, core: CoreWires, camera: Camera, spec: AnswerSpec) -> None:
        self._core, self.camera, self.answer = core, camera, Answer(spec)
        self.host = CoreWires(
            *(Signal.like(wire, name=f"host_{name}") for name, wire in vars(core).items())
        )
        super().__init__(
            {
                "loaded": In(1),
                "wanted": In(1),
                "released": In(1),
                "capture": In(1),
                "text": Out(stream.Signature(8)),
                "status": Out(_STATUS_BITS),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        core, host = self._core, self.host
        camera = m.submodules.camera = self.camera
        answer = m.submodules.answer = self.answer

        # A weight store needs the core's reset to last four cycles.
        hosted, was_hosted, settling = Signal(), Signal(), Signal(3)
        settled, granted, running = settling[-1], Signal(), Signal()
        m.d.sync += [hosted.eq(~self.released & (hosted | self.wanted)), was_hosted.eq(hosted)]
        with m.If(hosted != was_hosted):
            m.d.sync += [settling.eq(0), granted.eq(0), running.eq(0)]
        with m.Elif(settled):
            m.d.sync += [granted.eq(hosted), running.eq(~hosted & self.loaded)]
        with m.Else():
            m.d.sync += settling.eq(settling + 1)

        # The reset reaches all over the chip, so it needs a whole cycle.
        resets = Signal(init=1)
        m.d.sync += resets.eq(Mux(granted, host.rst, ~running | camera.core_rst))
        m.d.comb += [
            core.rst.eq(resets),
            core.s_axis_tdata.eq(Mux(granted, host.s_axis_tdata, camera.pixels.payload)),
            core.s_axis_tvalid.eq(Mux(granted, host.s_axis_tvalid, camera.pixels.valid)),
            core.m_axis_tready.eq(Mux(granted, host.m_axis_tready, answer.logits.ready)),
            host.s_axis_tready.eq(core.s_axis_tready & granted & ~resets),
            host.m_axis_tvalid.eq(core.m_axis_tvalid & granted),
            host.m_axis_tdata.eq(core.m_axis_tdata),
            host.m_axis_tlast.eq(core.m_axis_tlast),
            camera.run.eq(running),
            camera.pixels.ready.eq(core.s_axis_tready),
            camera.answered.eq(answer.answered),
            camera.capture.eq(self.capture & granted),
        ]

        middle_channel = len(core.s_axis_tdata) // 8 // 2
        m.d.comb += [
            answer.running.eq(running),
            answer.seeing.eq(camera.status[-8:] == protocol.Sensor.RUNNING),
            answer.abandoned.eq(camera.core_rst),
            answer.entering.eq(camera.pixels.valid),
            answer.pixel.valid.eq(camera.pixels.valid & camera.pixels.ready),
            answer.pixel.payload.eq(camera.pixels.payload.word_select(middle_channel, 8)),
            answer.logits.payload.eq(core.m_axis_tdata),
            answer.logits.valid.eq(core.m_axis_tvalid & camera.whole & running),
        ]
        m.d.sync += answer.last_logit.eq(core.m_axis_tlast)
        wiring.connect(m, answer.text, wiring.flipped(self.text))

        # The count comes before and after the answer, so that a host can tell a torn one.
        label = Cat(answer.label, Const(0, protocol.CLASS_BITS))[: protocol.CLASS_BITS]
        flags = Cat(answer.sure, camera.whole, Const(0, 2))
        m.d.comb += self.status.eq(Cat(answer.count, flags, label, answer.count, camera.status))
        return m
