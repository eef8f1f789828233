"""A quad SPI flash controller, which reads on from one address, a nibble for each pulse of SCK."""

from amaranth import Cat, EnableInserter, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import register
from nearfab.shell.store import flash_script as script
from nearfab.shell.store.flash_script import Test

PINS = wiring.Signature(
    {
        "select": Out(1),
        "clock": Out(1),
        "data_o": Out(4),
        "data_oe": Out(4),
        "data_i": In(4),
    }
)
"""What the registers of the I/O cells take and give. `select` is active high.

At full rate, `clock` asks for SCK to be high in the second half of a cycle. Otherwise it is SCK.
"""

# Leaving deep power-down takes up to 5 us, and 256 lines last at least 5.12.
_WAKE_BITS = 8


class FlashReader(wiring.Component):
    """Wakes the flash, and then gives the nibbles from `offset` on, the high one of a byte first.

    After `more` falls, up to four still come. `rewind` ends the read. Once it is low again, a new
    one starts just past the header if `again` is high.
    """

    def __init__(self, offset: int, cycles_per_clock: int) -> None:
        self._offset, self._cycles = offset, cycles_per_clock
        super().__init__(
            {
                "pins": Out(PINS),
                "more": In(1),
                "rewind": In(1),
                "again": In(1),
                "o": Out(stream.Signature(4, always_ready=True)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.script = rom = Memory(
            shape=script.LINE,
            depth=script.LINES,
            init=script.flash_script(self._offset),
            attrs={"ram_style": "block"},
        )
        port = rom.read_port()
        sequencer = _Sequencer()
        m.d.comb += [
            port.addr.eq(sequencer.address),
            sequencer.more.eq(self.more),
            sequencer.again.eq(self.again),
            self.o.payload.eq(sequencer.pins.data_i),
        ]
        # What is still on its way from the flash is stale, until a new read is about to start.
        with m.If(self.rewind | sequencer.parked):
            m.d.sync += sequencer.stale.eq(self.rewind)
        arrives = sequencer.arrives & ~sequencer.stale

        if self._cycles == 1:
            m.submodules.sequencer = sequencer
            m.d.comb += sequencer.line.eq(port.data)
            m.d.comb += self.o.valid.eq(arrives)
            wiring.connect(m, sequencer.pins, wiring.flipped(self.pins))
        else:
            step = self._slow_pins(m, sequencer)
            m.submodules.sequencer = EnableInserter(step)(sequencer)
            line = register(m, port.data.as_value())
            with m.If(step):
                m.d.sync += sequencer.line.eq(line)
            m.d.comb += self.o.valid.eq(arrives & step)
        return m

    def _slow_pins(self, m: Module, sequencer: "_Sequencer") -> Signal:
        """Stretches each line over several cycles. Returns a strobe for the last of them."""
        phase, pulse, step = Signal(self._cycles, init=1), Signal(), Signal()
        m.d.sync += phase.eq(phase.rotate_left(1))
        m.d.comb += step.eq(phase[-1])
        with m.If(step):
            m.d.sync += pulse.eq(sequencer.pins.clock)
            for name in ("select", "data_o", "data_oe"):
                m.d.sync += getattr(self.pins, name).eq(getattr(sequencer.pins, name))
        m.d.comb += self.pins.clock.eq(pulse & phase[self._cycles // 2 :].any())
        # The input register has what was on the pins just as SCK was told to fall again.
        with m.If(phase[1]):
            m.d.sync += sequencer.pins.data_i.eq(self.pins.data_i)
        return step


class _Sequencer(wiring.Component):
    """Follows the script, a line in each cycle. `line` comes a cycle after its `address`."""

    def __init__(self) -> None:
        super().__init__(
            {
                "address": Out(range(script.LINES)),
                "line": In(script.LINE),
                "pins": Out(PINS),
                "more": In(1),
                "again": In(1),
                "stale": In(1),
                "parked": Out(1),
                "arrives": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        line, pins = self.line, self.pins
        received, waited = Signal(8), Signal(_WAKE_BITS + 1)
        echo, again = line.value[script.ECHO_BIT], line.value[script.AGAIN_BIT]
        with m.If(line.shift):
            m.d.sync += received.eq(Cat(pins.data_i[1] | echo, received))
        with m.If(line.test == Test.WAKING):
            m.d.sync += waited.eq(waited + 1)

        jumps = Signal()
        tests = {
            Test.NEVER: 0,
            Test.WAKING: ~waited[-1],
            Test.BUSY: received[script.BUSY_BIT],
            Test.NOT_WINBOND: register(m, received != script.WINBOND),
            Test.NOT_ISSI: register(m, received != script.ISSI),
            Test.ISSI_IS_QUAD: received[script.ISSI_QE_BIT],
            Test.PARKED: self.stale,
            Test.STREAMING: ~self.stale,
        }
        with m.Switch(line.test):
            for test, holds in tests.items():
                with m.Case(test):
                    m.d.sync += jumps.eq(holds)
        with m.If(jumps):
            m.d.sync += self.address.eq(line.value)
        with m.Else():
            m.d.sync += self.address.eq(self.address + 1)

        streaming = line.test == Test.STREAMING
        first = line.value[0] | echo & received[-1] | again & self.again
        m.d.comb += [
            pins.select.eq(line.select),
            pins.clock.eq(line.select & (~streaming | self.more)),
            pins.data_o.eq(Cat(first, line.value[1:4])),
            pins.data_oe.eq(Cat(line.drive, line.drive_io1, line.drive, line.drive)),
        ]
        m.d.sync += self.parked.eq(jumps & (line.test == Test.PARKED))

        on_the_way = Signal(script.READ_LATENCY)
        m.d.sync += on_the_way.eq(Cat(streaming & self.more, on_the_way))
        with m.If(self.stale):
            m.d.sync += on_the_way.eq(0)
        m.d.comb += self.arrives.eq(on_the_way[-1])
        return m
