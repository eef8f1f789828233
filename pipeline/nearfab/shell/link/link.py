"""The whole link, from the pins of the host's port and of the camera to the core's streams."""

from dataclasses import dataclass

from amaranth import Cat, ClockDomain, Const, DomainRenamer, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out

from nearfab.board import protocol
from nearfab.core.ports import CorePorts
from nearfab.shell import spi
from nearfab.shell.answer.table import AnswerSpec
from nearfab.shell.camera.camera import CAMERA_PINS, Camera, CameraSpec
from nearfab.shell.link.receive_buffer import ReceiveBuffer
from nearfab.shell.link.replies import Encoder, Replies
from nearfab.shell.link.requests import Requests
from nearfab.shell.link.sharing import CoreWires, Sharing
from nearfab.shell.uart import Receiver, Transmitter

# Bits of the timer. 2**12 cycles outlast the 3 us for which iCE40 block RAM reads as zero after
# configuration, five times over at any clock up to 270 MHz.
_AWAKE_BIT = 12
_ACTIVITY_BIT = 21
_LIFE_BIT = 24


@dataclass(frozen=True)
class LinkSpec:
    ports: CorePorts
    design: bytes
    step_bits: int
    buffer_bytes: int
    spram: bool
    host: str = "uart"
    camera: CameraSpec | None = None
    answers: AnswerSpec | None = None
    """There with a camera, and only then."""


class Link(wiring.Component):
    """Ports named core_* go to the core, and those named store_* to its weight store, if any.

    No path runs straight from an input to an output, except from `spi_cs` to `spi_miso_oe`.
    """

    def __init__(self, spec: LinkSpec) -> None:
        self._spec = spec
        ports = spec.ports
        store = {
            "store_rst": Out(1, init=1),
            "store_verdict": In(protocol.Weights),
            "store_identity": In(8 * protocol.IDENTITY_BYTES),
        }
        options = dict(spi.PINS) if spec.host == "spi" else {}
        if spec.answers:
            options |= CAMERA_PINS | {"answer_class": Out(spec.answers.class_pins)}
            options |= {"answer_sure": Out(1), "answer_valid": Out(1)}
            store |= {"store_table_data": In(8), "store_table_valid": In(1)}
        super().__init__(
            {
                "clk": In(1),
                "locked": In(1),
                "step": In(spec.step_bits),
                "rx": In(1, init=1),
                "tx": Out(1, init=1),
                "life": Out(1),
                "activity": Out(1),
                "core_rst": Out(1, init=1),
                "core_s_axis_tdata": Out(8 * ports.shape[2] * ports.sample_bytes),
                "core_s_axis_tvalid": Out(1),
                "core_s_axis_tready": In(1),
                "core_m_axis_tdata": In(8 * ports.logit_bytes),
                "core_m_axis_tvalid": In(1),
                "core_m_axis_tready": Out(1),
                "core_m_axis_tlast": In(1),
                **(store if ports.program else {}),
                **options,
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        spec, has_camera = self._spec, self._spec.camera is not None
        m.domains.sync = domain = ClockDomain(local=True)
        m.d.comb += domain.clk.eq(self.clk)
        m.submodules.lock = FFSynchronizer(~self.locked, domain.rst, init=1)

        received, to_host = self._host_port(m)

        # A RESET byte acts before the buffer, so it gets through however stuck the rest is.
        restart, awake = Signal(init=1), Signal()
        m.d.sync += restart.eq(~awake | received.valid & (received.payload == protocol.RESET))
        m.domains.session = session = ClockDomain(local=True)
        m.d.comb += [session.clk.eq(self.clk), session.rst.eq(restart)]
        restartable = DomainRenamer("session")
        buffer = m.submodules.buffer = restartable(ReceiveBuffer(spec.buffer_bytes, spec.spram))
        requests = m.submodules.requests = restartable(Requests(spec.ports, has_camera))
        replies = Replies(spec.ports.logit_bytes, spec.design, bool(spec.ports.program), has_camera)
        m.submodules.replies = restartable(replies)
        encoder = Encoder(protocol.DEVICE_IDLE if spec.host == "spi" else protocol.END)
        m.submodules.encoder = restartable(encoder)
        wiring.connect(m, received, buffer.i)
        wiring.connect(m, buffer.o, requests.i)
        wiring.connect(m, replies.o, encoder.i)
        wiring.connect(m, buffer.credit, encoder.credit)
        wiring.connect(m, requests.fault, encoder.fault)
        wiring.connect(m, encoder.o, to_host)
        m.d.comb += encoder.is_end.eq(replies.is_end)

        # One counter times bursts. Between them it runs free, for the start-up delay and LEDs.
        timer, clear = replies.cycles, Signal()
        # Its upper half gets the carry a cycle late, long before it is read.
        low, high, was_high = timer[:16], timer[16:], Signal()
        with m.If(clear):
            m.d.sync += Cat(timer, was_high).eq(0)
        with m.Else():
            m.d.sync += was_high.eq(low[-1])
            with m.If(~replies.wants_status):
                m.d.sync += low.eq(low + 1)
            with m.If(was_high & ~low[-1]):
                m.d.sync += high.eq(high + 1)
        core = CoreWires.of(self)
        if has_camera:
            sharing = self._sharing(m, core, requests, replies)
            loaded = self.store_verdict == protocol.Weights.READY if spec.ports.program else 1
            m.d.comb += [sharing.loaded.eq(awake & loaded), sharing.released.eq(restart)]
            self._print(m, sharing.text, requests.accepted, to_host)
            core = sharing.host
        m.submodules.session = restartable(self._session(core, requests, replies, clear))

        beat = Signal()
        m.d.sync += [awake.eq(awake | timer[_AWAKE_BIT]), beat.eq(timer[_ACTIVITY_BIT])]
        if spec.ports.program:
            m.d.comb += [self.store_rst.eq(~awake), replies.identity.eq(self.store_identity)]
        m.d.comb += self.life.eq(timer[_LIFE_BIT])
        with m.If(received.valid):
            m.d.sync += self.activity.eq(1)
        with m.Elif(beat & ~timer[_ACTIVITY_BIT]):
            m.d.sync += self.activity.eq(0)
        return m

    def _host_port(self, m: Module) -> tuple[stream.Interface, stream.Interface]:
        """The bytes from the host, and those for it."""
        if self._spec.host == "spi":
            m.submodules.spi = port = spi.SpiPort()
            for name, member in spi.PINS.items():
                inner, outer = getattr(port, name), getattr(self, name)
                m.d.comb += outer.eq(inner) if member.flow == Out else inner.eq(outer)
            return port.o, port.i
        m.submodules.receiver = receiver = Receiver(self._spec.step_bits)
        m.d.comb += [receiver.step.eq(self.step), receiver.line.eq(self.rx)]
        if self._spec.camera:  # It shares the transmitter with the text: see `_print`.
            return receiver.o, stream.Signature(8).flip().create()
        return receiver.o, self._transmitter(m)

    def _transmitter(self, m: Module) -> stream.Interface:
        m.submodules.transmitter = transmitter = Transmitter(self._spec.step_bits)
        m.d.comb += [transmitter.step.eq(self.step), self.tx.eq(transmitter.line)]
        return transmitter.i

    def _print(
        self, m: Module, text: stream.Interface, accepted: Value, replies: stream.Interface
    ) -> None:
        """Sends the answers' text on the serial line, except while a host has a session there."""
        line = self._transmitter(m)
        if self._spec.host == "spi":
            wiring.connect(m, text, line)
            return
        muted = Signal()
        m.d.session += muted.eq(muted | accepted)
        m.d.comb += [
            line.payload.eq(Mux(replies.valid, replies.payload, text.payload)),
            line.valid.eq(replies.valid | text.valid & ~muted),
            replies.ready.eq(line.ready),
            text.ready.eq(muted | line.ready & ~replies.valid),
        ]

    def _sharing(self, m: Module, core: CoreWires, requests: Requests, replies: Replies) -> Sharing:
        spec = self._spec
        assert spec.camera and spec.answers
        m.submodules.sharing = sharing = Sharing(core, Camera(spec.camera), spec.answers)
        camera, answer, header = sharing.camera, sharing.answer, requests.header
        camera.join_pins(m, self)
        wiring.connect(m, camera.samples, replies.samples)
        m.d.comb += [
            # IDENTIFY alone leaves the camera at work, so that a host can poll for its answers.
            sharing.wanted.eq(requests.pixels.valid | requests.accepted & header.burst),
            sharing.capture.eq(replies.wants_status & ~header.control),
            camera.field.eq(header.number),
            replies.captured.eq(camera.captured),
            replies.camera.eq(sharing.status),
            self.answer_class.eq(answer.label),
            self.answer_sure.eq(answer.sure),
            self.answer_valid.eq(answer.valid),
        ]
        if spec.ports.program:
            m.d.comb += answer.table.payload.eq(self.store_table_data)
            m.d.comb += answer.table.valid.eq(self.store_table_valid)
        return sharing

    def _session(
        self, core: CoreWires, requests: Requests, replies: Replies, clear: Signal
    ) -> Module:
        """What follows a reset: one control request, its status reply, and then images."""
        m = Module()
        captures = ~requests.header.control if self._spec.camera else Const(0)
        checked, answered = Signal(protocol.NUMBER_BITS), Signal(protocol.NUMBER_BITS)
        # The start of a burst takes as long to reach the timer as its end does.
        bursting, began, frame_done, odd_cycle = Signal(), Signal(3), Signal(), Signal()
        m.d.sync += [
            began.eq(Cat(began[0] | bursting & core.s_axis_tready, began)),
            requests.in_sequence.eq(requests.header.number == checked),
            odd_cycle.eq(~odd_cycle),
            frame_done.eq(core.m_axis_tvalid & core.m_axis_tlast),
            replies.confirmed.eq(checked != answered),
            clear.eq(0),
        ]
        m.d.comb += [
            requests.pixels.ready.eq(core.s_axis_tready),
            core.s_axis_tdata.eq(requests.pixels.payload),
            core.s_axis_tvalid.eq(requests.pixels.valid | bursting),
            core.m_axis_tready.eq(replies.logits.ready | bursting),
            replies.logits.payload.eq(core.m_axis_tdata),
            replies.logits.valid.eq(core.m_axis_tvalid & requests.wants_images),
            replies.last_logit.eq(core.m_axis_tlast),
            replies.header.number.eq(answered),
            replies.header.control.eq(replies.wants_status & ~captures),
            replies.header.burst.eq(replies.wants_status & requests.header.burst),
        ]

        # A session keeps the weights' state as it began, and uses the core only if they are ready.
        usable, bursts = Const(1), requests.header.burst & ~captures
        if self._spec.ports.program:
            usable, bursts, ready = Signal(), Signal(), self.store_verdict == protocol.Weights.READY
            with m.If(requests.accepted & ~requests.wants_images):
                m.d.sync += [replies.state.eq(self.store_verdict), usable.eq(ready)]
                m.d.sync += bursts.eq(requests.header.burst & ~captures & ready)

        with m.FSM():
            with m.State("reset"), m.If(requests.accepted):
                m.d.sync += [requests.paused.eq(1), clear.eq(1)]
                m.next = "counting"
            # Counting up to the request's number serves all controls: the others set the
            # sequence that way, and BURST counts the frames that leave the core.
            with m.State("counting"):
                m.d.sync += [core.rst.eq(0), clear.eq(~began[-1])]
                m.d.sync += bursting.eq(bursts)
                with m.If(requests.in_sequence):
                    m.d.sync += [replies.wants_status.eq(1), bursting.eq(0), core.rst.eq(1)]
                    m.next = "status"
                with m.Elif(Mux(bursts, frame_done & bursting, odd_cycle)):
                    m.d.sync += [checked.eq(checked + 1), answered.eq(answered + 1)]
            with m.State("status"), m.If(replies.finished):
                m.d.sync += [replies.wants_status.eq(0), requests.paused.eq(0)]
                m.d.sync += [requests.wants_images.eq(usable), core.rst.eq(0)]
                m.next = "images"
            with m.State("images"):
                with m.If(requests.accepted):
                    m.d.sync += checked.eq(checked + 1)
                with m.If(replies.finished):
                    m.d.sync += answered.eq(answered + 1)
        return m
