"""Resets a sensor and writes its registers over I2C, and does so again whenever its frames stop."""

from amaranth import Cat, Module, Signal
from amaranth.lib import memory, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.counting import Loop
from nearfab.shell.camera.registers import Script

_QUARTER_BIT_CYCLES = 256
"""At 48 MHz that is 47 kHz, slow enough for a pin's own pull-up."""
_SLOTS, _SLOT_BYTES, _BITS = 128, 8, 9
_FIRST_SLOT = 96
_BEFORE_RESET, _AFTER_RESET, _WRITING, _RUNNING = range(4)


class SetUp(wiring.Component):
    """One counter is the whole sequence: four phases of 128 slots, each of 1.5 ms and one write.

    The first phase ends with the reset, the second waits for it, and the third writes. The fourth
    is a watchdog, which `alive` takes back to its start. SCCB leaves the ninth bit of a byte
    undefined, so nothing is read: a sensor shows that it is there by its frames.
    """

    def __init__(self, script: Script, speed: int) -> None:
        assert len(script.writes) < _SLOTS
        self._script, self._speed = script, speed
        super().__init__(
            {
                "alive": In(1),
                "scl": Out(1, init=1),
                "sda": Out(1, init=1),
                "running": Out(1),
                "missing": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        script, length = self._script, self._script.register_bytes + 2
        cycle = Loop(m, _QUARTER_BIT_CYCLES * self._speed, Signal(init=1))
        quarter, bit, byte = Signal(2), Signal(range(_BITS)), Signal(range(_SLOT_BYTES))
        slot, phase = Signal(range(_SLOTS), init=_FIRST_SLOT), Signal(2, init=_BEFORE_RESET)
        next_bit, next_byte, next_slot = Signal(), Signal(), Signal()
        acknowledging = bit[-1]
        m.d.sync += [
            next_bit.eq(cycle.last & quarter.all()),
            next_byte.eq(next_bit & acknowledging),
            next_slot.eq(next_byte & (byte == _SLOT_BYTES - 1)),
        ]
        with m.If(cycle.last):
            m.d.sync += quarter.eq(quarter + 1)
        with m.If(next_byte):
            m.d.sync += bit.eq(0)
        with m.Elif(next_bit):
            m.d.sync += bit.eq(bit + 1)
        with m.If(next_slot):
            m.d.sync += Cat(slot, phase).eq(Cat(slot, phase) + 1)
        with m.If(next_byte):
            m.d.sync += byte.eq(byte + 1)
        with m.If(self.alive):
            m.d.sync += [slot.eq(0), self.missing.eq(0)]
        with m.Elif(self.running & (phase != _RUNNING)):
            m.d.sync += self.missing.eq(1)
        m.d.sync += self.running.eq(phase == _RUNNING)

        messages = dict(enumerate(script.writes)) | {_SLOTS - 1: script.reset}
        contents = b"".join(
            (script.message(messages[at]) if at in messages else b"").ljust(4, b"\0")
            for at in range(_SLOTS)
        )
        bits = [value >> 7 - at & 1 for value in contents for at in range(8)]
        m.submodules.rom = rom = memory.Memory(
            shape=1, depth=len(bits), init=bits, attrs={"rom_style": "block"}
        )
        port, level = rom.read_port(), Signal()
        m.d.comb += port.addr.eq(Cat(bit[:3], byte[:2], slot))

        last, listed, due, talking, stopping = (Signal() for _ in range(5))
        m.d.sync += [
            level.eq(port.data | acknowledging),
            last.eq(slot == _SLOTS - 1),
            listed.eq(slot < len(script.writes)),
            due.eq((phase == _BEFORE_RESET) & last | (phase == _WRITING) & listed),
            talking.eq(due & (byte < length)),
            stopping.eq(due & (byte == length) & (bit == 0)),
        ]
        # A stop is one more low bit: SDA rises in the bit after it, while SCL stays high.
        with m.If(cycle.last), m.Switch(quarter):
            with m.Case(0), m.If(talking & (byte == 0) & (bit == 0)):
                m.d.sync += self.sda.eq(0)
            with m.Case(1):
                m.d.sync += self.scl.eq(~talking & ~stopping)
            with m.Case(2):
                m.d.sync += self.sda.eq(~stopping & (level | ~talking))
            with m.Case(3):
                m.d.sync += self.scl.eq(1)
        return m
