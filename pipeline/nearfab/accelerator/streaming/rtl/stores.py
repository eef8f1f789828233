"""Memories, built the way that the plan chose for them."""

import numpy as np
from amaranth.hdl import Array, Const, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory, ReadPort
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import delay, delay_valid, levels, register
from nearfab.accelerator.parts.counting import Loop, balance, one_ahead
from nearfab.accelerator.streaming.nodes import Queue, Store
from nearfab.accelerator.streaming.rtl.flow import flow
from nearfab.core.integer import Integers, Span
from nearfab.toolchain.families.fabric import Fabric


def table(m: Module, store: Store, rows: Integers, bits: int, advance: Value) -> Value:
    """A cycle after each `advance`, the next of `rows`: values of `bits` bits, side by side."""
    return rom(m, store, rows, bits, Loop(m, len(rows), advance).count)


def ready_table(m: Module, store: Store, rows: Integers, bits: int, advance: Value) -> Value:
    """The same in the very cycle of `advance`, so that nothing has to wait for it in a register."""
    early = one_ahead(m, advance)
    return rom(m, store, rows, bits, Loop(m, len(rows), early).count, early)


def banked_table(
    m: Module, store: Store, rows: Integers, bits: int, advance: Value, depth: int
) -> Value:
    """The same after three cycles, from banks of `depth` rows.

    Left to synthesis, the choice of bank would share a cycle with the block RAM's slow output.
    """
    banks = np.resize(rows, (-(-len(rows) // depth), depth, rows.shape[1]))
    count, low = Loop(m, len(rows), advance).count, levels(depth)
    words = register(m, rom(m, store, np.concatenate(banks, axis=1), bits, count[:low]))
    choices = Array(words.word_select(bank, store.width) for bank in range(len(banks)))
    return register(m, choices[delay(m, count[low:], 2)].as_value())


def rom(
    m: Module, store: Store, rows: Integers, bits: int, address: Value, enable: Value | int = 1
) -> Value:
    """A cycle after each address, that row."""
    digits = (rows[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(rows), -1)
    words = [int.from_bytes(row, "little") for row in np.packbits(digits, 1, bitorder="little")]
    if len(words) == 1:
        return Const(words[0], digits.shape[1])
    style = {"rom_style": "block" if store.block else "logic"}
    m.submodules += (
        memory := Memory(shape=digits.shape[1], depth=len(words), init=words, attrs=style)
    )
    port = memory.read_port()
    m.d.comb += [port.addr.eq(address), port.en.eq(enable)]
    return port.data


def ram(
    m: Module, store: Store, fabric: Fabric, depth: int, address: Value, word: Value, write: Value
) -> ReadPort:
    """No reader here uses a word in the cycle of its write, so synthesis need not order the two."""
    style = "block" if store.block else "distributed" if fabric.lut_ram else "logic"
    attributes = {"ram_style": style, "no_rw_check": 1}
    m.submodules += (memory := Memory(shape=store.width, depth=depth, init=[], attrs=attributes))
    port = memory.write_port()
    m.d.comb += [port.addr.eq(address), port.data.eq(word), port.en.eq(write)]
    return memory.read_port()


def delay_line(m: Module, store: Store, fabric: Fabric, word: Value, advance: Value) -> Signal:
    """What `word` was, `store.depth` advances ago."""
    if store.depth < 3 or not (store.block or fabric.lut_ram):
        stages = store.depth
    else:
        stages = 1
        ahead = Loop(m, store.depth - 1, advance).count
        behind = Signal.like(ahead, init=store.depth - 2)
        port = ram(m, store, fabric, store.depth - 1, behind, word, advance)
        m.d.comb += [port.addr.eq(ahead), port.en.eq(advance)]
        with m.If(advance):
            m.d.sync += behind.eq(ahead)
        word = port.data
    for _ in range(stages):
        earlier = Signal(store.width, reset_less=True)
        with m.If(advance):
            m.d.sync += earlier.eq(word)
        word = earlier
    return earlier


class WordQueue(wiring.Component):
    def __init__(self, node: Queue, fabric: Fabric) -> None:
        self._unit, self._fabric = node, fabric
        words = stream.Signature(node.takes.bits)
        super().__init__({"i": In(flow(node.takes)), "room": Out(1), "o": Out(words)})

    def elaborate(self, platform: None) -> Module:
        m = Module()
        store = self._unit.store
        written = Signal(range(2 * store.depth))
        read = Signal.like(written)
        port = ram(m, store, self._fabric, store.depth, written[:-1], self.i.data, self.i.valid)
        with m.If(self.i.valid):
            m.d.sync += written.eq(written + 1)

        free, waiting = ~self.o.valid | self.o.ready, written != read
        m.d.comb += [port.addr.eq(read[:-1]), port.en.eq(free), self.o.payload.eq(port.data)]
        with m.If(free):
            m.d.sync += self.o.valid.eq(waiting)
            with m.If(waiting):
                m.d.sync += read.eq(read + 1)
        limit, taken = self._unit.limit, delay_valid(m, free & waiting, 1)
        spare = balance(
            m, Span(limit - store.depth - 1, limit), limit, ~taken.as_signed(), self.i.valid
        )
        m.d.comb += self.room.eq(~spare[-1])
        return m
