"""Turns the array's totals into words of a map, a few units in each cycle."""

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, signed
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import delay, delay_valid, register
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.shared.rtl import rounding
from nearfab.accelerator.shared.rtl.countdown import countdown
from nearfab.accelerator.shared.spec import EngineSpec

_MARKS = data.StructLayout({"fresh": 1, "writes": 1, "ends_position": 1, "ends_line": 1})
"""What travels beside each step's values."""


def stores(spec: EngineSpec) -> wiring.Signature:
    """Words for the maps' memory. Each `word` follows a cycle after its `valid` and its marks."""
    marks = dict.fromkeys(("valid", "ends_position", "ends_line"), Out(1))
    return wiring.Signature(marks | {"word": Out(spec.lanes * spec.widths.value_bits)})


class Finisher(wiring.Component):
    """`start` and its marks come as many cycles before `totals` as the table takes to read.

    `will_store` comes as many cycles before `o.valid` as a tap takes to read.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        super().__init__(
            {
                "descriptor": In(spec.descriptor),
                "start": In(1),
                "commits": In(1),
                "ends_line": In(1),
                "totals": In(spec.units * spec.widths.sum_bits),
                "table_index": Out(range(spec.finish_steps)),
                "table_word": In(spec.table_bits),
                "lookup_address": In(range(spec.lookup_slots * spec.lookup_words)),
                "lookup_word": In(spec.lookup_word_bits),
                "writes_lookup": In(1),
                "will_store": Out(1),
                "o": Out(stores(spec)),
                "busy": Out(1),
            }
        )

    def elaborate(self, platform: None) -> Module:
        m = Module()
        spec, widths, descriptor = self._spec, self._spec.widths, self.descriptor
        in_flight: list[Value] = []

        def later(valid: Value, cycles: int) -> Value:
            for _ in range(cycles):
                in_flight.append(valid := delay_valid(m, valid, 1))
            return valid

        step, piece, marks, bit, scaled = self._walk(m, in_flight)
        lag = spec.table_latency
        step, piece, marks = later(step, lag), delay(m, piece, lag), delay(m, marks, lag)
        sums = self._hold(m, delay_valid(m, self.start, lag), step)
        entries = (
            spec.entry(self.table_word.word_select(at, spec.entry.size))
            for at in range(spec.finishers)
        )
        totals = [Signal(signed(widths.sum_bits), reset_less=True) for _ in sums]
        shifts = [Signal(widths.shift_bits, reset_less=True) for _ in sums]
        slots = [Signal(range(spec.lookup_slots), reset_less=True) for _ in sums]
        held_marks = Signal(_MARKS.size, reset_less=True)
        with m.If(step):
            m.d.sync += held_marks.eq(marks)
            for total, shift, slot, each, entry in zip(
                totals, shifts, slots, sums, entries, strict=True
            ):
                m.d.sync += [total.eq(each + entry.bias), slot.eq(entry.lookup)]
                m.d.sync += shift.eq(entry.shift + piece * widths.value_bits)

        # A total stays where it is while it is scaled, and moves on in the last of those cycles.
        done = later(Mux(descriptor.scales_negative, later(scaled, lag), step), 1)
        bit, last_bit = delay(m, bit, lag), delay(m, scaled, lag - 1)

        results, time = [], 0
        for total, shift, slot in zip(totals, shifts, slots, strict=True):
            guarded = Cat(Const(0, widths.guard_bits), total).as_signed()
            product = rounding.scaled(m, guarded, step, bit, last_bit)
            scales = Mux(total[-1], descriptor.scales_negative, descriptor.scales_positive)
            chosen = register(m, Mux(scales, product, guarded))
            *value, time = rounding.shifted(m, widths, chosen, register(m, shift), descriptor.even)
            result, time = (
                rounding.clamped(m, widths, descriptor, *value),
                time + 1 + rounding.CLAMP_CYCLES,
            )
            if spec.lookup_slots:
                result = self._looked_up(m, result, delay(m, slot, time))
            results.append(result)

        time += spec.lookup_cycles - spec.tap_ram.latency
        done, marks = later(done, time), _MARKS(delay(m, held_marks, time))
        m.d.comb += self.will_store.eq(done & marks.writes)
        done = later(done, spec.tap_ram.latency)
        marks = _MARKS(delay(m, marks.as_value(), spec.tap_ram.latency))
        m.d.comb += [
            self.o.valid.eq(done & marks.writes),
            self.o.ends_position.eq(marks.ends_position),
            self.o.ends_line.eq(marks.ends_line),
            self.o.word.eq(self._largest(m, results, done, marks.fresh)),
        ]
        m.d.sync += self.busy.eq(Cat(self.start, in_flight).any())
        return m

    def _walk(self, m: Module, in_flight: list[Value]) -> tuple[Value, ...]:
        """Steps through a sum's units, and round again for each further piece of a logit.

        Returns the step, the piece, the marks, the scale's next bit, and whether it has run out.
        """
        spec, descriptor = self._spec, self.descriptor
        active, step, resting = Signal(), Signal(), Signal()
        part = Loop(m, spec.lanes // spec.finishers, step)
        word = Loop(m, spec.tile_words, part.wraps)
        piece = Loop(m, spec.widths.pieces, word.wraps & descriptor.wide)

        def index(*loops: Loop) -> Value:
            return Cat(loop.count for loop in loops if loop.length > 1)

        ends = word.wraps & (piece.last | ~descriptor.wide)
        count = countdown(m, descriptor.scale_steps, step, resting)
        rested = count[-1]
        stays_active = self.start | active & ~ends
        rests = step & descriptor.scales_negative | resting & ~rested
        m.d.sync += [active.eq(stays_active), resting.eq(rests), step.eq(stays_active & ~rests)]
        m.d.comb += self.table_index.eq(index(part, word))
        in_flight += [active, resting]

        fresh, commits, ends_line, writing = Signal(), Signal(init=1), Signal(), Signal()
        is_last = index(word, piece) == descriptor.last_word
        with m.If(self.start):
            m.d.sync += [fresh.eq(commits), commits.eq(self.commits), writing.eq(self.commits)]
            m.d.sync += ends_line.eq(self.ends_line)
        with m.Elif(part.wraps & is_last):
            m.d.sync += writing.eq(0)
        marks = Cat(fresh, writing & part.last, is_last, ends_line)
        bit = descriptor.scale.bit_select(count[:-1], 1) & resting & ~rested
        return step, piece.count, marks, bit, resting & rested

    def _hold(self, m: Module, load: Value, step: Value) -> list[Value]:
        """The totals move past the finishers in a ring, which frees the array for its next sum."""
        spec, bits = self._spec, self._spec.widths.sum_bits
        held = Signal.like(self.totals, reset_less=True)
        with m.If(load | step):
            m.d.sync += held.eq(Mux(load, self.totals, held.rotate_right(spec.finishers * bits)))
        return [held.word_select(at, bits) for at in range(spec.finishers)]

    def _looked_up(self, m: Module, value: Value, slot: Value) -> Value:
        spec, ram, bits = self._spec, self._spec.lookup_ram, self._spec.widths.value_bits
        in_word = (spec.lookup_word_bits // bits).bit_length() - 1
        write = (self.lookup_address, self.lookup_word, self.writes_lookup)
        word = ram.build(m, Cat(value[in_word : spec.widths.lookup_bits], slot), write)
        value = delay(m, value, ram.latency)
        found = word.word_select(value[:in_word], bits)
        return register(m, Mux(self.descriptor.looks_up, found, value))

    def _largest(self, m: Module, results: list[Value], valid: Value, fresh: Value) -> Value:
        """Each unit's largest result so far moves round a ring too. Its top is the newest word."""
        spec, bits = self._spec, self._spec.widths.value_bits
        ring = Signal(spec.units * bits, reset_less=True)
        olds = (ring.word_select(at, bits) for at in range(len(results)))
        news = [Mux(fresh | (new > old), new, old) for new, old in zip(results, olds, strict=True)]
        with m.If(valid):
            m.d.sync += ring.eq(Cat(ring[len(news) * bits :], news))
        return ring[-spec.lanes * bits :]
