"""8N1 serial ports for any clock of at least four cycles a bit.

Bits are timed by a phase accumulator: `step` is the fraction of a bit that passes in each cycle.
It is a port, so that it can be chosen after routing, along with the clock.
"""

from amaranth import Cat, Const, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out


class Receiver(wiring.Component):
    """`o.payload` is there for one cycle only."""

    def __init__(self, step_bits: int) -> None:
        super().__init__(
            {
                "step": In(step_bits),
                "line": In(1, init=1),
                "o": Out(stream.Signature(8, always_ready=True)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        now, before = Signal(init=1), Signal(init=1)
        m.submodules.synchronizer = FFSynchronizer(self.line, now, init=1)
        m.d.sync += before.eq(now)

        busy = Signal()
        running = busy | (before & ~now)
        half_bit = 1 << len(self.step) - 1
        phase = Signal(len(self.step) + 1, init=half_bit)
        m.d.sync += busy.eq(running)
        with m.If(running):
            m.d.sync += phase.eq(phase[:-1] + self.step)
        with m.Else():
            m.d.sync += phase.eq(half_bit)

        # A byte is whole once its start bit has been shifted to the bottom. The stop bit is not
        # sampled, which leaves time to get ready for the next start bit; the CRC finds errors.
        bits = Signal(9, init=0x1FF)
        m.d.comb += [self.o.payload.eq(bits[1:]), self.o.valid.eq(~bits[0])]
        with m.If(self.o.valid):
            m.d.sync += [bits.eq(bits.init), busy.eq(0)]
        with m.Elif(phase[-1]):
            m.d.sync += bits.eq(Cat(bits[1:], before))
            with m.If(bits.all() & before):  # A glitch, not a start bit.
                m.d.sync += busy.eq(0)
        return m


class Transmitter(wiring.Component):
    def __init__(self, step_bits: int) -> None:
        super().__init__(
            {"step": In(step_bits), "i": In(stream.Signature(8)), "line": Out(1, init=1)}
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        phase = Signal(len(self.step) + 1)
        m.d.sync += phase.eq(phase[:-1] + self.step)

        bits = Signal(10)
        m.d.sync += self.i.ready.eq(bits == 0)
        with m.If(self.i.valid & self.i.ready):
            m.d.sync += [bits.eq(Cat(Const(0), self.i.payload, Const(1))), self.i.ready.eq(0)]
        with m.Elif(phase[-1] & bits.any()):
            m.d.sync += [self.line.eq(bits[0]), bits.eq(bits[1:])]
        return m
