"""Large on-chip memories: banks of block RAM, or the iCE40 UltraPlus's single-port RAM."""

from collections.abc import Sequence

from amaranth.hdl import Array, Cat, ClockSignal, Const, Instance, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import delay, delay_valid, register, resized
from nearfab.core.board import SPRAM_WORDS
from nearfab.toolchain.families.fabric import Fabric

SPRAM_BITS = 16


def spram(m: Module, address: Value, word: Value, write: Value, select: Value) -> Value:
    """What was at `address`, a cycle later. It holds while `select` is low. A write spoils it."""
    outputs = []
    for low in range(0, len(word), SPRAM_BITS):
        outputs.append(Signal(SPRAM_BITS, name="stored"))
        m.submodules += Instance(
            "SB_SPRAM256KA",
            i_CLOCK=ClockSignal(),
            i_ADDRESS=resized(address, SPRAM_WORDS.bit_length() - 1),
            i_DATAIN=resized(word[low : low + SPRAM_BITS], SPRAM_BITS),
            i_MASKWREN=Const(0b1111, 4),
            i_WREN=write,
            i_CHIPSELECT=select,
            i_STANDBY=Const(0),
            i_SLEEP=Const(0),
            i_POWEROFF=Const(1),  # Active low.
            o_DATAOUT=outputs[-1],
        )
    return Cat(outputs)[: len(word)]


class BlockRam:
    """Writes are seen by reads that start two cycles later. Reads take `latency` cycles.

    A slow RAM's output gets a register of its own, and so does the choice between its banks.
    """

    def __init__(self, fabric: Fabric, width: int, depth: int) -> None:
        self._fabric, self._width, self._depth = fabric, width, depth
        self.blocks, self._banks, self._bank_depth = fabric.tiling(width, depth, writable=True)
        # Banks lie all over the chip, so the address gets a cycle to reach them.
        self.latency = fabric.rom_latency + 2 * (self._banks > 1)

    def build(
        self,
        m: Module,
        address: Value,
        write: tuple[Value, Value, Value] | None,
        contents: Sequence[int] = (),
    ) -> Value:
        """`write` is an address, a word and an enable."""
        low, travel = self._bank_depth.bit_length() - 1, int(self._banks > 1)
        address, words = delay(m, address, travel), []
        if write:
            to, word = (delay(m, value, travel) for value in write[:2])
        for bank in range(self._banks):
            start = bank * self._bank_depth
            m.submodules += (
                memory := Memory(
                    shape=self._width,
                    depth=max(min(self._bank_depth, self._depth - start), 2),
                    init=contents[start : start + self._bank_depth],
                    attrs={"ram_style": "block", "no_rw_check": 1},
                )
            )
            if write:
                port = memory.write_port()
                chosen = write[2] & (write[0][low:] == bank) if travel else write[2]
                enable = delay_valid(m, chosen, travel)
                m.d.comb += [port.addr.eq(to[:low]), port.data.eq(word), port.en.eq(enable)]
            reader = memory.read_port()
            m.d.comb += reader.addr.eq(address[:low])
            words.append(delay(m, reader.data, self._fabric.rom_latency - 1))
        if not travel:
            return words[0]
        bank = delay(m, address[low:], self._fabric.rom_latency)
        return register(m, Array(words)[bank].as_value())


class CyclicStream(wiring.Component):
    """A RAM that is filled once, and then read round and round, a word in every cycle.

    Words enter at `load` after a reset, unless there are `contents`. `restart` must be high for as
    long as they do, and for two cycles more; it takes the reader back to the first word.
    """

    def __init__(
        self, fabric: Fabric, width: int, depth: int, in_spram: bool, contents: Sequence[int] = ()
    ) -> None:
        self._depth, self._contents = depth, contents
        self._ram = None if in_spram else BlockRam(fabric, width, depth)
        super().__init__(
            {
                "load": In(stream.Signature(width, always_ready=True)),
                "restart": In(1),
                "o": Out(stream.Signature(width)),
            }
        )

    def elaborate(self, platform: None) -> Module:
        m = Module()
        if self._ram is None:
            self._in_spram(m)
        else:
            self._in_block_ram(m, self._ram)
        return m

    def _in_spram(self, m: Module) -> None:
        """One address serves loading and reading, so it goes back only as `restart` ends."""
        address = Signal(range(self._depth))
        final = Signal.like(address, reset_less=True)
        write, restarted = self.load.valid, Signal(init=1)
        free = ~self.o.valid | self.o.ready
        read = free & ~restarted
        m.d.sync += restarted.eq(self.restart)
        with m.If(write):
            m.d.sync += final.eq(address)
        with m.If(Mux(restarted, write | ~self.restart, free)):
            wraps = Mux(restarted, ~self.restart, address == final)
            m.d.sync += address.eq(Mux(wraps, 0, address + 1))
        m.d.comb += self.o.payload.eq(spram(m, address, self.load.payload, write, read | write))
        m.d.sync += self.o.valid.eq(~self.restart & ~restarted)

    def _in_block_ram(self, m: Module, ram: BlockRam) -> None:
        # The last word's address. It counts up from -1 as the words are loaded.
        final = Signal(range(-1, self._depth), init=len(self._contents) - 1)
        address, read = Signal(range(self._depth)), Signal()
        writer = None
        if not self._contents:
            with m.If(self.load.valid):
                m.d.sync += final.eq(final + 1)
            writer = final[:-1], register(m, self.load.payload), delay_valid(m, self.load.valid, 1)
        with m.If(self.restart | read & (address == final[:-1])):
            m.d.sync += address.eq(0)
        with m.Elif(read):
            m.d.sync += address.eq(address + 1)
        words = ram.build(m, address, writer, self._contents)
        self._queue(m, words, read, ~final[-1], ram.latency)

    def _queue(self, m: Module, words: Value, read: Signal, may: Value, latency: int) -> None:
        """A pipelined RAM cannot stall, so a short queue has room for all that is in flight."""
        depth = 1 << (latency + 3).bit_length()
        queue = Memory(shape=len(words), depth=depth, init=[], attrs={"no_rw_check": 1})
        m.submodules += queue
        written, taken = (Signal(range(2 * depth)) for _ in range(2))
        in_flight, owed = Signal(latency), Signal(range(depth + 1))
        take = Signal()
        writer, reader = queue.write_port(), queue.read_port()
        free = ~self.o.valid | self.o.ready
        m.d.comb += [
            take.eq(free & (written != taken)),
            writer.addr.eq(written),
            writer.data.eq(words),
            writer.en.eq(in_flight[-1]),
            reader.addr.eq(taken),
            reader.en.eq(free),
            self.o.payload.eq(reader.data),
        ]
        m.d.sync += [
            read.eq(may & (owed < depth - 1)),
            in_flight.eq(Cat(read, in_flight)),
            owed.eq(owed + read - take),
            written.eq(written + in_flight[-1]),
            taken.eq(taken + take),
            self.o.valid.eq(take | ~free),
        ]
        with m.If(self.restart):
            m.d.sync += [each.eq(0) for each in (read, in_flight, owed, written, taken)]
            m.d.sync += self.o.valid.eq(0)
