"""The shared engine: its parts and its memories, behind an AXI4-Stream face.

program --> loader --> weight cache, taps and tables
                            |
pixels --> maps --> array --+--> finisher --> maps --> logits
"""

from collections.abc import Sequence

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import delay, delay_valid, register
from nearfab.accelerator.parts.axi import axi_ports
from nearfab.accelerator.parts.ram import CyclicStream, spram
from nearfab.accelerator.shared.rtl.array import accumulate, gated, row_sums
from nearfab.accelerator.shared.rtl.finisher import Finisher
from nearfab.accelerator.shared.rtl.loader import Loader
from nearfab.accelerator.shared.rtl.ports import LogitSender, PixelReceiver
from nearfab.accelerator.shared.rtl.sequencer import Sequencer
from nearfab.accelerator.shared.spec import EngineSpec, Mode
from nearfab.core.board import SPRAM_WORDS
from nearfab.core.ports import CorePorts

_MARKS = data.StructLayout({"ends": 1, "commits": 1, "ends_line": 1})
"""What travels beside each row."""


def _reads_gate(marks: data.View) -> Value:
    return marks.commits & ~marks.ends


class SharedCore(wiring.Component):
    """`program` has the words of a program that is built in. Otherwise it comes through ports."""

    def __init__(self, spec: EngineSpec, ports: CorePorts, program: Sequence[int] = ()) -> None:
        self._spec, self._program = spec, program
        self._loader, self._sequencer = Loader(spec), Sequencer(spec)
        self._finisher, self._sender = Finisher(spec), LogitSender(spec)
        self._receiver = PixelReceiver(spec, ports.sample_bytes)
        members = axi_ports(ports)
        for name in () if program else ("resident", "streamed"):
            members |= {f"{name}_tdata": In(spec.word_bits), f"{name}_tvalid": In(1)}
            members[f"{name}_tready"] = Out(1)
        super().__init__(members)

    def elaborate(self, platform: None) -> Module:
        m = Module()
        spec = self._spec
        m.submodules.loader = loader = self._loader
        m.submodules.sequencer = sequencer = self._sequencer
        m.submodules.finisher = finisher = self._finisher
        m.submodules.receiver = receiver = self._receiver
        m.submodules.sender = sender = self._sender
        descriptor = sequencer.descriptor
        in_flight: list[Value] = []

        def later(valid: Value, marks: data.View, cycles: int) -> tuple[Value, data.View]:
            for _ in range(cycles):
                in_flight.append(valid := delay_valid(m, valid, 1))
            return valid, _MARKS(delay(m, marks.as_value(), cycles))

        self._connect_ports(m)
        self._connect_table(m)
        taps = spec.tap_ram.build(
            m, sequencer.row, (loader.tap_row, loader.tap.as_value(), loader.writes_tap)
        )
        tap, lag = spec.tap(taps), spec.tap_ram.latency
        valid, _ = later(sequencer.step, _MARKS(Signal(_MARKS.size)), lag)
        marks = _MARKS(Cat(tap.ends, tap.commits, delay(m, sequencer.ends_line, lag)))
        address = tap.address + sequencer.base
        if spec.widths.has_gates:
            address = Mux(_reads_gate(tap) & descriptor.gate_stays, tap.address, address)
        word = register(m, self._maps(m, address))
        valid, marks = later(valid, marks, spec.map_latency + 2)
        weights = self._weights(m, lag + spec.map_latency + 2)

        sends = descriptor.mode == Mode.SEND
        m.d.comb += [
            sender.start.eq(sequencer.start),
            sender.valid.eq(valid & sends),
            sender.word.eq(word),
            sender.ends.eq(marks.ends),
            sender.ends_frame.eq(marks.ends_line & descriptor.ends_frame),
        ]
        values = [word.word_select(lane, spec.widths.value_bits) for lane in range(spec.lanes)]
        is_gated: Value = Const(0)
        if spec.widths.has_gates:
            weights, is_gated = gated(m, spec, values, weights, valid, _reads_gate(marks))
        sums, time = row_sums(m, spec, values, weights, is_gated)
        ahead = spec.table_latency - 1
        valid, marks = later(valid & ~sends, marks, time - ahead)
        m.d.comb += [
            finisher.descriptor.eq(descriptor),
            finisher.start.eq(valid & marks.ends),
            finisher.commits.eq(marks.commits),
            finisher.ends_line.eq(marks.ends_line),
        ]
        valid, marks = later(valid, marks, ahead)
        totals = accumulate(m, spec.widths.sum_bits, sums, valid, marks.ends)
        m.d.comb += finisher.totals.eq(Cat(totals))

        # The port may refuse a logit, so the next is not read until this one has been taken.
        owed = Signal()
        owes = sends & sequencer.step & sequencer.ends_position | owed & ~(
            sender.o.valid & sender.o.ready
        )
        m.d.sync += owed.eq(owes)
        computing = register(m, Cat(sequencer.step, in_flight).any())
        m.d.comb += [
            sequencer.pause.eq(owes | finisher.will_store & spec.maps_in_spram),
            sequencer.busy.eq(computing | finisher.busy | receiver.busy | owed),
            receiver.start.eq(sequencer.start & (descriptor.mode == Mode.RECEIVE)),
        ]
        return m

    def _connect_ports(self, m: Module) -> None:
        def connect(name: str, port: wiring.PureInterface) -> None:
            payload, valid, ready = (
                getattr(self, f"{name}_t{n}") for n in ("data", "valid", "ready")
            )
            m.d.comb += [port.payload.eq(payload), port.valid.eq(valid), ready.eq(port.ready)]

        connect("s_axis", self._receiver.i)
        logits = self._sender.o
        m.d.comb += [
            self.m_axis_tdata.eq(logits.payload),
            self.m_axis_tvalid.eq(logits.valid),
            self.m_axis_tlast.eq(self._sender.last),
            logits.ready.eq(self.m_axis_tready),
        ]
        if not self._program:
            connect("resident", self._loader.resident)
            connect("streamed", self._loader.streamed)
            return
        spec, words = self._spec, self._program
        m.submodules.program = rom = CyclicStream(
            spec.fabric, spec.word_bits, len(words), False, words
        )
        wiring.connect(m, rom.o, self._loader.resident)

    def _connect_table(self, m: Module) -> None:
        """The sequencer reads it between passes, and the finisher during them."""
        loader, sequencer, finisher = self._loader, self._sequencer, self._finisher
        index = Mux(sequencer.reads_table, sequencer.table_index, finisher.table_index)
        parts = []
        for ram, enable in zip(self._spec.table_rams, loader.writes_table, strict=False):
            write = (loader.address[: len(index) + len(sequencer.slot)], loader.data, enable)
            part = ram.build(m, Cat(index, sequencer.slot), write)
            parts.append(delay(m, part, self._spec.table_latency - ram.latency))
        word = Cat(parts)
        m.d.comb += [
            sequencer.table_word.eq(word),
            finisher.table_word.eq(word),
            finisher.lookup_address.eq(loader.address),
            finisher.lookup_word.eq(loader.data),
            finisher.writes_lookup.eq(loader.writes_lookup),
            sequencer.loaded_slot.eq(loader.slot),
            loader.oldest_slot.eq(sequencer.slot),
            loader.oldest_row.eq(sequencer.oldest_row),
        ]

    def _weights(self, m: Module, lag: int) -> list[list[Value]]:
        """By unit and lane, `lag` cycles after their row's step."""
        spec, loader = self._spec, self._loader
        row = delay(m, self._sequencer.row, lag - spec.plane_ram.latency)
        address, bits = loader.address[: len(row)], loader.data[: spec.multipliers]
        planes = [spec.plane_ram.build(m, row, (address, bits, on)) for on in loader.writes_planes]
        weights = [Cat(plane[at] for plane in planes).as_signed() for at in range(spec.multipliers)]
        return [weights[at : at + spec.lanes] for at in range(0, len(weights), spec.lanes)]

    def _maps(self, m: Module, read: Value) -> Value:
        """Stores what the receiver and the finisher give. Returns the word at `read`."""
        spec, descriptor = self._spec, self._sequencer.descriptor
        receives = descriptor.mode == Mode.RECEIVE
        pixels, results = self._receiver.o, self._finisher.o
        store = delay_valid(m, pixels.valid | results.valid, 1)
        ends_line = Mux(receives, pixels.ends_line, results.ends_line)
        next_position = Mux(ends_line, descriptor.write_line_jump, descriptor.write_column_jump)
        jump = register(
            m, Mux(receives | results.ends_position, next_position, descriptor.write_word_jump)
        )
        address = Signal(spec.address_bits, reset_less=True)
        with m.If(self._sequencer.start):
            m.d.sync += address.eq(descriptor.write_address)
        with m.Elif(store):
            m.d.sync += address.eq(address + jump)
        word, write = (
            register(m, Mux(receives, pixels.word, results.word)),
            delay_valid(m, store, 1),
        )
        read = read[: spec.address_bits]
        if spec.maps_in_spram:
            return self._sprams(m, register(m, Mux(store, address, read)), word, write)
        return spec.map_ram.build(m, register(m, read), (register(m, address), word, write))

    def _sprams(self, m: Module, address: Value, word: Value, write: Value) -> Value:
        low = SPRAM_WORDS.bit_length() - 1
        banks = range(self._spec.map_words // SPRAM_WORDS)
        words = [spram(m, address[:low], word, write, address[low:] == bank) for bank in banks]
        return Cat(words).word_select(register(m, address[low:]), len(word))
