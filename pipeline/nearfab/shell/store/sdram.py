"""A controller for 16-bit SDR SDRAM that is written once, and then read round and round."""

import math
from enum import IntEnum

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.core.board import Sdram

BITS = 16
FASTEST_MHZ = 125
"""Set by the round trip of a read: see docs/memories.md."""


def _cycles(nanoseconds: float) -> int:
    return math.ceil(nanoseconds * FASTEST_MHZ / 1000)


# The slowest of the parts that boards carry.
_POWER_UP = _cycles(200_000)
_PRECHARGE, _ACTIVATE, _WRITE_RECOVERY = _cycles(20), _cycles(20), _cycles(20)
_REFRESH, _LEAST_OPEN = _cycles(70), _cycles(45)
_REFRESH_INTERVAL_US = 64_000 / 8192
_FIRST_REFRESHES = 8
_CAS_LATENCY = 3
_READ_LATENCY = _CAS_LATENCY + 2
"""The I/O cells' registers add a cycle each way."""
_ALL_BANKS = 1 << 10

_OPEN_CYCLES = 256
"""A row stays open for this long at most, and a refresh follows every time that one closes."""
_ROUND = _ACTIVATE + _OPEN_CYCLES + _PRECHARGE + _REFRESH
BITS_PER_CYCLE = BITS * _OPEN_CYCLES / _ROUND
SLOWEST_MHZ = (_ROUND + _WRITE_RECOVERY) / _REFRESH_INTERVAL_US


class _Command(IntEnum):
    """RAS, CAS and WE from the top bit down, each active high."""

    NOTHING = 0b000
    READ = 0b010
    WRITE = 0b011
    ACTIVATE = 0b100
    PRECHARGE = 0b101
    REFRESH = 0b110
    SET_MODE = 0b111


def pins(sdram: Sdram) -> wiring.Signature:
    """What the registers of the I/O cells take and give. Commands are active high."""
    return wiring.Signature(
        {
            "ras": Out(1),
            "cas": Out(1),
            "write": Out(1),
            "mask": Out(1, init=1),
            "bank": Out(len(sdram.bank)),
            "address": Out(len(sdram.address)),
            "data_o": Out(BITS),
            "data_oe": Out(1),
            "data_i": In(BITS),
        }
    )


class SdramController(wiring.Component):
    """Takes words at `i` once it is `awake`, until `restart` is first high.

    From then on it gives them at `o` while `more` is high, over and over, with `last` on the final
    one. They start from the first whenever `restart` falls.
    """

    def __init__(self, sdram: Sdram) -> None:
        self._sdram = sdram
        super().__init__(
            {
                "pins": Out(pins(sdram)),
                "awake": Out(1),
                "i": In(stream.Signature(BITS)),
                "empty": Out(1, init=1),
                "restart": In(1),
                "more": In(1),
                "o": Out(stream.Signature(BITS, always_ready=True)),
                "last": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        pins, columns = self.pins, self._sdram.column_bits
        address = Signal(columns + len(pins.bank) + len(pins.address))
        bank, row = address[columns:][: len(pins.bank)], address[-len(pins.address) :]

        # Both counts are two short, so that their sign marks the last word.
        words = Signal(range(-2, 1 << len(address)), init=-2)
        left = Signal.like(words)
        filled, is_open, row_ends = Signal(), Signal(), Signal()
        write = is_open & self.i.valid
        read = is_open & filled & self.more & ~self.empty
        lap_ends = read & left[-1]
        m.d.comb += self.i.ready.eq(is_open)
        with m.If(write):
            m.d.sync += [words.eq(words + 1), self.empty.eq(0)]
        with m.If(self.restart | lap_ends):
            m.d.sync += [address.eq(0), row_ends.eq(0), left.eq(words), filled.eq(1)]
        with m.Elif(read | write):
            m.d.sync += [address.eq(address + 1), left.eq(left - 1)]
            m.d.sync += row_ends.eq(address[:columns] == (1 << columns) - 2)

        # One more cycle than the latency, since the command is a register.
        reads, lasts = Signal(_READ_LATENCY + 1), Signal(_READ_LATENCY + 1)
        m.d.sync += [
            reads.eq(Mux(self.restart, 0, Cat(read, reads))),
            lasts.eq(Cat(left[-1], lasts)),
            self.o.valid.eq(reads[-1] & ~self.restart),
            self.o.payload.eq(pins.data_i),
            self.last.eq(lasts[-1]),
        ]

        command = Cat(pins.write, pins.cas, pins.ras)
        m.d.sync += [command.eq(_Command.NOTHING), pins.data_oe.eq(write)]
        m.d.sync += pins.data_o.eq(self.i.payload)
        # A wait is over when this is negative.
        timer = Signal(range(-1, _POWER_UP), init=_POWER_UP - 1)
        waited = timer[-1]
        with m.If(~waited):
            m.d.sync += timer.eq(timer - 1)

        def issue(what: _Command, cycles: int, where: Value | int = 0) -> None:
            m.d.sync += [command.eq(what), timer.eq(cycles - 2), pins.address.eq(where)]

        refreshes, age = Signal(range(_FIRST_REFRESHES)), Signal(_LEAST_OPEN - 1)
        # Whether the row that is open, or opening, is no longer the one for `address`.
        moved, astray = Signal(), Signal()
        m.d.sync += age.eq(Cat(Const(1), age))
        with m.FSM():
            with m.State("power up"), m.If(waited):
                issue(_Command.PRECHARGE, _PRECHARGE, _ALL_BANKS)
                m.next = "first refreshes"
            with m.State("first refreshes"), m.If(waited):
                issue(_Command.REFRESH, _REFRESH)
                m.d.sync += refreshes.eq(refreshes + 1)
                with m.If(refreshes == _FIRST_REFRESHES - 1):
                    m.next = "mode"
            with m.State("mode"), m.If(waited):
                # Bursts of one word: a command in every cycle still fills the bus.
                issue(_Command.SET_MODE, _PRECHARGE, _CAS_LATENCY << 4)
                m.d.sync += [self.awake.eq(1), pins.mask.eq(0)]
                m.next = "refresh"
            with m.State("refresh"), m.If(waited):
                issue(_Command.REFRESH, _REFRESH)
                m.next = "activate"
            with m.State("activate"), m.If(waited):
                issue(_Command.ACTIVATE, _ACTIVATE - 1, row)
                m.d.sync += [pins.bank.eq(bank), age.eq(0), astray.eq(0)]
                m.next = "opening"
            with m.State("opening"), m.If(waited):
                m.d.sync += [timer.eq(_OPEN_CYCLES - 2), is_open.eq(~astray)]
                m.next = "open"
            with m.State("open"):
                m.d.sync += pins.address.eq(address[:columns])
                with m.If(read | write):
                    m.d.sync += command.eq(Mux(filled, _Command.READ, _Command.WRITE))
                with m.If(waited | astray | lap_ends | (read | write) & row_ends):
                    m.d.sync += is_open.eq(0)
                    m.d.sync += timer.eq(Mux(filled, -1, _WRITE_RECOVERY - 2))
                    m.next = "precharge"
            with m.State("precharge"), m.If(waited & age[-1]):
                issue(_Command.PRECHARGE, _PRECHARGE, _ALL_BANKS)
                m.next = "refresh"
        with m.If(self.restart):
            m.d.sync += moved.eq(0)
            with m.If(moved | read | write):
                m.d.sync += [astray.eq(1), is_open.eq(0)]
        with m.Elif(read | write):
            m.d.sync += moved.eq(1)
        return m
