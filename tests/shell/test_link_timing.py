"""What the driver cannot see: glitches, the start-up delay and the LEDs."""

from amaranth import ClockDomain, ClockSignal, Module
from amaranth.sim import Simulator

from nearfab.board.protocol import Kind, Packet
from nearfab.core.ports import CorePorts
from nearfab.shell.link import link
from nearfab.shell.uart import Receiver

CYCLES_PER_BIT, STEP_BITS = 4, 10


def levels(data):
    bits = [(byte << 1 | 0x200) >> at & 1 for byte in data for at in range(10)]
    return [bit for bit in bits for _ in range(CYCLES_PER_BIT)]


def trace(top, dut, line, waveform, *watched, clock="sync"):
    """The watched signals in each cycle, while `line` follows `waveform`."""
    rows = []

    async def bench(context):
        context.set(dut.step, 2**STEP_BITS // CYCLES_PER_BIT)
        for level in waveform:
            context.set(line, level)
            rows.append([context.get(signal) for signal in watched])
            await context.tick(clock)

    simulator = Simulator(top)
    simulator.add_clock(1e-6, domain=clock)
    simulator.add_testbench(bench)
    simulator.run()
    return rows


def test_a_glitch_is_no_start_bit():
    dut = Receiver(STEP_BITS)
    waveform = [1] * 5 + [0] + [1] * 9 + levels(b"\x00\xa5\xff") + [1] * 5
    rows = trace(dut, dut, dut.line, waveform, dut.o.valid, dut.o.payload)
    assert bytes(byte for valid, byte in rows if valid) == b"\x00\xa5\xff"


def test_the_core_stays_in_reset_until_the_start_up_delay_is_over(monkeypatch):
    for name, bit in (("_AWAKE_BIT", 9), ("_ACTIVITY_BIT", 7), ("_LIFE_BIT", 8)):
        monkeypatch.setattr(link, name, bit)
    ports = CorePorts(shape=(2, 2, 1), classes=2, logit_bytes=1, logit_exponent=0)
    dut, top = link.Link(link.LinkSpec(ports, bytes(8), STEP_BITS, 256, spram=False)), Module()
    top.submodules.dut, top.domains.pin = dut, ClockDomain("pin")
    top.d.comb += [dut.clk.eq(ClockSignal("pin")), dut.locked.eq(1)]
    request = levels(Packet(Kind.IDENTIFY, 0).encode())
    waveform = [1] * 20 + request + [1] * 500 + request + [1] * 100
    rows = trace(
        top, dut, dut.rx, waveform, dut.tx, dut.core_rst, dut.life, dut.activity, clock="pin"
    )
    tx, core_rst, life, activity = zip(*rows, strict=True)

    second = 520 + len(request)
    assert all(tx[:second]) and all(core_rst[:second]) and not all(tx)
    assert (activity[10], activity[150], activity[second - 1]) == (0, 1, 0)
    assert (life[100], life[400], life[600]) == (0, 1, 0)
