"""The whole link, from the UART's pins to the core's streams."""

from dataclasses import dataclass

from amaranth import Cat, ClockDomain, Const, DomainRenamer, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out

from nearfab.board import protocol
from nearfab.core.ports import CorePorts
from nearfab.shell.link.receive_buffer import ReceiveBuffer
from nearfab.shell.link.replies import Encoder, Replies
from nearfab.shell.link.requests import Requests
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


class Link(wiring.Component):
    """Ports named core_* go to the core, and those named store_* to its weight store, if any.

    No path runs straight from an input to an output.
    """

    def __init__(self, spec: LinkSpec) -> None:
        self._spec = spec
        ports = spec.ports
        store = {
            "store_rst": Out(1, init=1),
            "store_verdict": In(protocol.Weights),
            "store_identity": In(8 * protocol.IDENTITY_BYTES),
        }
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
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        spec = self._spec
        m.domains.sync = domain = ClockDomain(local=True)
        m.d.comb += domain.clk.eq(self.clk)
        m.submodules.lock = FFSynchronizer(~self.locked, domain.rst, init=1)

        m.submodules.receiver = receiver = Receiver(spec.step_bits)
        m.submodules.transmitter = transmitter = Transmitter(spec.step_bits)
        m.d.comb += [
            receiver.step.eq(self.step),
            receiver.line.eq(self.rx),
            transmitter.step.eq(self.step),
            self.tx.eq(transmitter.line),
        ]

        # A RESET byte acts before the buffer, so it gets through however stuck the rest is.
        restart, awake = Signal(init=1), Signal()
        m.d.sync += restart.eq(~awake | receiver.o.valid & (receiver.o.payload == protocol.RESET))
        m.domains.session = session = ClockDomain(local=True)
        m.d.comb += [session.clk.eq(self.clk), session.rst.eq(restart)]
        restartable = DomainRenamer("session")
        buffer = m.submodules.buffer = restartable(ReceiveBuffer(spec.buffer_bytes, spec.spram))
        requests = m.submodules.requests = restartable(Requests(spec.ports))
        replies = Replies(spec.ports.logit_bytes, spec.design, bool(spec.ports.program))
        m.submodules.replies = restartable(replies)
        encoder = m.submodules.encoder = restartable(Encoder())
        wiring.connect(m, receiver.o, buffer.i)
        wiring.connect(m, buffer.o, requests.i)
        wiring.connect(m, replies.o, encoder.i)
        wiring.connect(m, buffer.credit, encoder.credit)
        wiring.connect(m, requests.fault, encoder.fault)
        wiring.connect(m, encoder.o, transmitter.i)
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
        m.submodules.session = restartable(self._session(requests, replies, clear))

        beat = Signal()
        m.d.sync += [awake.eq(awake | timer[_AWAKE_BIT]), beat.eq(timer[_ACTIVITY_BIT])]
        if spec.ports.program:
            m.d.comb += [self.store_rst.eq(~awake), replies.identity.eq(self.store_identity)]
        m.d.comb += self.life.eq(timer[_LIFE_BIT])
        with m.If(receiver.o.valid):
            m.d.sync += self.activity.eq(1)
        with m.Elif(beat & ~timer[_ACTIVITY_BIT]):
            m.d.sync += self.activity.eq(0)
        return m

    def _session(self, requests: Requests, replies: Replies, clear: Signal) -> Module:
        """What follows a reset: one control request, its status reply, and then images."""
        m = Module()
        checked, answered = Signal(protocol.NUMBER_BITS), Signal(protocol.NUMBER_BITS)
        # The start of a burst takes as long to reach the timer as its end does.
        bursting, began, frame_done, odd_cycle = Signal(), Signal(3), Signal(), Signal()
        m.d.sync += [
            began.eq(Cat(began[0] | bursting & self.core_s_axis_tready, began)),
            requests.in_sequence.eq(requests.header.number == checked),
            odd_cycle.eq(~odd_cycle),
            frame_done.eq(self.core_m_axis_tvalid & self.core_m_axis_tlast),
            replies.confirmed.eq(checked != answered),
            clear.eq(0),
        ]
        m.d.comb += [
            requests.pixels.ready.eq(self.core_s_axis_tready),
            self.core_s_axis_tdata.eq(requests.pixels.payload),
            self.core_s_axis_tvalid.eq(requests.pixels.valid | bursting),
            self.core_m_axis_tready.eq(replies.logits.ready | bursting),
            replies.logits.payload.eq(self.core_m_axis_tdata),
            replies.logits.valid.eq(self.core_m_axis_tvalid & requests.wants_images),
            replies.last_logit.eq(self.core_m_axis_tlast),
            replies.header.number.eq(answered),
            replies.header.control.eq(replies.wants_status),
            replies.header.burst.eq(replies.wants_status & requests.header.burst),
        ]

        # A session keeps the weights' state as it began, and uses the core only if they are ready.
        usable, bursts = Const(1), requests.header.burst
        if self._spec.ports.program:
            usable, bursts, ready = Signal(), Signal(), self.store_verdict == protocol.Weights.READY
            with m.If(requests.accepted & ~requests.wants_images):
                m.d.sync += [replies.state.eq(self.store_verdict), usable.eq(ready)]
                m.d.sync += bursts.eq(requests.header.burst & ready)

        with m.FSM():
            with m.State("reset"), m.If(requests.accepted):
                m.d.sync += [requests.paused.eq(1), clear.eq(1)]
                m.next = "counting"
            # Counting up to the request's number serves both controls: IDENTIFY sets the
            # sequence that way, and BURST counts the frames that leave the core.
            with m.State("counting"):
                m.d.sync += [self.core_rst.eq(0), clear.eq(~began[-1])]
                m.d.sync += bursting.eq(bursts)
                with m.If(requests.in_sequence):
                    m.d.sync += [replies.wants_status.eq(1), bursting.eq(0), self.core_rst.eq(1)]
                    m.next = "status"
                with m.Elif(Mux(bursts, frame_done & bursting, odd_cycle)):
                    m.d.sync += [checked.eq(checked + 1), answered.eq(answered + 1)]
            with m.State("status"), m.If(replies.finished):
                m.d.sync += [replies.wants_status.eq(0), requests.paused.eq(0)]
                m.d.sync += [requests.wants_images.eq(usable), self.core_rst.eq(0)]
                m.next = "images"
            with m.State("images"):
                with m.If(requests.accepted):
                    m.d.sync += checked.eq(checked + 1)
                with m.If(replies.finished):
                    m.d.sync += answered.eq(answered + 1)
        return m
