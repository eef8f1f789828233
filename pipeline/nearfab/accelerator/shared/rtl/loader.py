"""Reads the program, and fills the weight cache and the tables ahead of the sequencer."""

from amaranth.hdl import Cat, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import delay, delay_valid, register
from nearfab.accelerator.shared.rtl.countdown import countdown
from nearfab.accelerator.shared.spec import SLOTS, SPARE_ROWS, EngineSpec, Run


class Loader(wiring.Component):
    """The cache has a RAM for each bit plane. A plane is written to its own and to all above it,
    which extends the sign of narrow weights with no logic at all."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        words, lookups = stream.Signature(spec.word_bits), spec.lookup_slots * spec.lookup_words
        super().__init__(
            {
                "resident": In(words),
                "streamed": In(words),
                "oldest_row": In(range(spec.cache_rows)),
                "oldest_slot": In(range(SLOTS)),
                "slot": Out(range(SLOTS)),
                "tap_row": Out(range(spec.cache_rows)),
                "tap": Out(spec.tap),
                "writes_tap": Out(1),
                "address": Out(range(max(spec.cache_rows, SLOTS * spec.slot_words, lookups))),
                "data": Out(spec.word_bits),
                "writes_planes": Out(spec.widths.weight_bits),
                "writes_table": Out(spec.table_parts),
                "writes_lookup": Out(1),
            }
        )

    def elaborate(self, platform: None) -> Module:
        m = Module()
        spec = self._spec
        wants_header, decoding, running = Signal(init=1), Signal(), Signal()
        needs_word, room = Signal(), self._room(m)
        is_streamed = Signal(init=not spec.has_resident)
        # `active` is `running` and `room` in one register, to keep the handshake short.
        active, wants_word = Signal(), Signal()
        valid = Mux(is_streamed, self.streamed.valid, self.resident.valid)
        step = Signal()
        m.d.comb += [
            step.eq(active & (valid | ~needs_word)),
            wants_word.eq(wants_header | active & needs_word),
            self.resident.ready.eq(wants_word & ~is_streamed),
            self.streamed.ready.eq(wants_word & is_streamed),
        ]
        word = Signal(spec.word_bits, reset_less=True)
        # A register of its own steers the words, so that their load stays off the handshake.
        is_resident = Signal(init=spec.has_resident)
        with m.If(wants_word):
            m.d.sync += word.eq(Mux(is_resident, self.resident.payload, self.streamed.payload))

        header = spec.header(word[: spec.header.size])
        kind, tap = Signal.like(header.kind, reset_less=True), Signal(spec.tap, reset_less=True)
        planes = Signal.like(header.planes, reset_less=True)
        last_plane = countdown(m, Mux(decoding, header.planes, planes), decoding, step)[-1]
        row_done = step & last_plane
        last_row = countdown(m, header.count, decoding, row_done)[-1]
        run_done = row_done & last_row
        keeps_running = decoding | running & ~run_done
        is_table, is_lookup = kind[:2] == Run.TABLE, kind[2:].any()
        if spec.lookup_slots:
            # No pass may be waiting or running. That is known a cycle after the header.
            is_idle = register(m, self.slot == self.oldest_slot)
            room &= Mux(decoding, ~header.kind[2], ~is_lookup | is_idle)
        m.d.sync += [
            wants_header.eq(run_done | wants_header & ~valid),
            decoding.eq(wants_header & valid),
            running.eq(keeps_running),
            active.eq(keeps_running & room),
        ]

        plane = Signal(range(spec.widths.weight_bits), reset_less=True)
        with m.If(decoding):
            m.d.sync += [kind.eq(header.kind), tap.eq(header.tap), planes.eq(header.planes)]
            m.d.sync += [needs_word.eq(header.kind != Run.ZERO), plane.eq(0)]
            if spec.has_resident:
                m.d.sync += [is_streamed.eq(header.streamed), is_resident.eq(~header.streamed)]
        with m.Elif(step):
            m.d.sync += plane.eq(Mux(last_plane, 0, plane + 1))
            for packed, count in (
                (Run.DENSE, spec.dense_planes),
                (Run.DIAGONAL, spec.diagonal_planes),
            ):
                if count > 1:
                    with m.If(kind[:2] == packed):
                        m.d.sync += needs_word.eq(last_plane | _in_word(plane, count).all())
            with m.If(last_plane):
                m.d.sync += tap.address.eq(tap.address + 1)
        with m.If(row_done & ~is_table & ~is_lookup):
            m.d.sync += self.tap_row.eq(self.tap_row + 1)
        with m.If(delay_valid(m, run_done & is_table, 1)):
            m.d.sync += self.slot.eq(self.slot + 1)

        # The row that is being loaded is always free, so its tap is written in every cycle.
        m.d.comb += [
            self.tap.address.eq(tap.address),
            self.tap.ends.eq(tap.ends & last_row),
            self.tap.commits.eq(tap.commits & last_row),
            self.writes_tap.eq(running),
        ]
        part = _in_word(tap.address, spec.table_parts)
        entry = Cat(tap.address[len(part) :][: spec.slot_words.bit_length() - 1], self.slot)
        address = Mux(is_lookup, tap.address, Mux(is_table, entry, self.tap_row))
        m.d.comb += self.address.eq(delay(m, address[: len(self.address)], 2))
        self._write(m, word, step, kind, plane, part)
        return m

    def _room(self, m: Module) -> Value:
        rows = register(m, (self.tap_row - self.oldest_row)[: len(self.tap_row)])
        slots = register(m, (self.slot - self.oldest_slot)[: len(self.slot)])
        full = rows[(SPARE_ROWS - 1).bit_length() - 1 :].all()
        return ~full & ~slots[1:].all()

    def _write(
        self, m: Module, word: Value, step: Value, kind: Value, plane: Value, part: Value
    ) -> None:
        """Two cycles after each step."""
        spec = self._spec
        stepped, kind, plane = delay_valid(m, step, 1), register(m, kind), register(m, plane)
        is_lookup, kind, part = kind[2:].any(), kind[:2], register(m, part)
        is_table = kind == Run.TABLE
        diagonal = word.word_select(_in_word(plane, spec.diagonal_planes), spec.units)
        # Tables have one plane, so they pass as the first of a dense row does.
        dense = word.word_select(_in_word(plane, spec.dense_planes), spec.multipliers)
        bits = [*(bit & ((kind == Run.DENSE) | is_table) for bit in dense), *word[len(dense) :]]
        for unit in range(spec.units):
            bits[unit * spec.lanes + unit % spec.lanes] |= diagonal[unit] & (kind == Run.DIAGONAL)
        m.d.comb += self.data.eq(register(m, Cat(bits)))
        m.d.sync += self.writes_lookup.eq(stepped & is_lookup)
        for at, enable in enumerate(self.writes_table):
            m.d.sync += enable.eq(stepped & is_table & (part == at))
        for at, enable in enumerate(self.writes_planes):
            reaches = sum(1 << below for below in range(at + 1))
            m.d.sync += enable.eq(stepped & ~is_table & ~is_lookup & (reaches >> plane)[0])


def _in_word(count: Value, size: int) -> Value:
    """`count` modulo a power of two."""
    return count[: size.bit_length() - 1]
