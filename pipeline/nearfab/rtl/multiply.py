"""The matrix-vector unit: words in, biased totals out."""

import numpy as np
from amaranth.hdl import Cat, Module, Mux, Signal, Value

from nearfab.core.integer import Integers, Span
from nearfab.core.plan.units import Multiply
from nearfab.rtl import products
from nearfab.rtl.arithmetic import add_up, aligned, delay, delay_valid, register
from nearfab.rtl.counting import Loop
from nearfab.rtl.flow import Piece, lanes_of, shape_of
from nearfab.rtl.stores import banked_table, table


class Multiplier(Piece[Multiply]):
    def elaborate(self, platform: None) -> Module:
        m = Module()
        unit = self.unit
        weights = self._weights()
        wait = 1 if unit.unrolled else unit.rom_latency
        values = self._values(delay(m, self.i.data, wait))
        if unit.unrolled:
            terms = products.by_constants(m, unit, values, weights[0, 0])
            shortfall = np.zeros_like(unit.conv.bias)
        else:
            row = self._row(m, weights.reshape(-1, unit.multipliers))
            terms = products.by_table(m, unit, values, row)
            missing = products.shortfall(unit, weights).sum(axis=(1, 2))
            shortfall = missing.ravel()[: unit.conv.layer.units]

        sums, time = aligned(m, [add_up(m, each) for each in terms])
        assert time <= unit.sum_latency, "the timing model would size stores too small"
        valid = delay_valid(m, self.i.valid, wait + time)
        span = unit.conv.sums + Span(-int(shortfall.max()), 0)
        sums, valid = self._accumulate(m, sums, valid, span)
        sums, valid = self._serialise(m, sums, valid, span)
        self._add_bias(m, sums, valid, unit.conv.bias + (shortfall << unit.conv.shifts))
        return m

    def _weights(self) -> Integers:
        """By fold, step, tap and output."""
        unit = self.unit
        rows, columns, inputs, units = unit.conv.weights.shape
        high, wide = unit.stacked
        split = unit.conv.weights.reshape(rows // high, high, columns // wide, wide, inputs, units)
        by_step = split.transpose(0, 2, 4, 3, 1, 5).reshape(unit.steps, unit.taps, units)
        padded = np.pad(by_step, ((0, 0), (0, 0), (0, unit.folds * unit.outputs - units)))
        return padded.reshape(unit.steps, unit.taps, unit.folds, -1).transpose(2, 0, 1, 3)

    def _row(self, m: Module, rows: Integers) -> Value:
        """The weights for each word, `rom_latency` cycles after it."""
        unit = self.unit
        contents = unit.weight_store, rows, unit.weight_bits, self.i.valid
        if unit.bank_depth:
            return banked_table(m, *contents, unit.bank_depth)
        return delay(m, table(m, *contents), unit.rom_latency - 1)

    def _values(self, word: Value) -> list[list[Value]]:
        """By group and tap, in the order of `_weights`."""
        unit = self.unit
        stacked = unit.stacked[0] * unit.stacked[1]
        lanes = np.arange(unit.takes.lanes).reshape(stacked, -1).T.reshape(unit.groups, -1)
        view = lanes_of(unit.takes, word)
        return [[view[lane] for lane in group] for group in lanes.tolist()]

    def _accumulate(
        self, m: Module, sums: list[Value], valid: Value, span: Span
    ) -> tuple[list[Value], Value]:
        if self.unit.steps == 1:
            return sums, valid
        step = Loop(m, self.unit.steps, valid)
        first = step.first
        totals = [Signal(shape_of(span), reset_less=True, name="total") for _ in sums]
        with m.If(valid):
            for total, addend in zip(totals, sums, strict=True):
                m.d.sync += total.eq(Mux(first, addend, total + addend))
        return [*totals], delay_valid(m, step.wraps, 1)

    def _serialise(
        self, m: Module, sums: list[Value], valid: Value, span: Span
    ) -> tuple[list[Value], Value]:
        unit, lanes = self.unit, self.unit.lanes
        if lanes == unit.outputs:
            return sums, valid
        words = unit.outputs // lanes
        held = [Signal(shape_of(span), reset_less=True, name="held") for _ in sums]
        for at, (stage, total) in enumerate(zip(held, sums, strict=True)):
            behind = held[at + lanes] if at + lanes < len(held) else total
            m.d.sync += stage.eq(Mux(valid, total, behind))
        pending = Signal(words)
        m.d.sync += pending.eq(pending[1:] | valid.replicate(words))
        slot = Loop(m, unit.folds * words, pending[0])
        real = slot.track(np.arange(slot.length) * lanes < unit.conv.layer.units)
        return [*held[:lanes]], pending[0] & real

    def _add_bias(self, m: Module, sums: list[Value], valid: Value, bias: Integers) -> None:
        unit, span = self.unit, self.unit.gives.span
        bits = min(Span.around(bias).signed_bits, span.bits)
        biases = table(m, unit.bias_store, bias.reshape(-1, unit.lanes), bits, valid)
        word = Loop(m, unit.bias_store.depth, valid)
        totals = []
        for lane, shifts in enumerate(unit.conv.shifts.reshape(-1, unit.lanes).T):
            shifted, *others = (sums[lane].shift_left(int(shift)) for shift in np.unique(shifts))
            for shift, other in zip(np.unique(shifts)[1:], others, strict=True):
                shifted = Mux(word.track(shifts == shift), other, shifted)
            total = register(m, shifted, span) + biases.word_select(lane, bits).as_signed()
            totals.append(register(m, total, span))
        m.d.comb += [self.o.data.eq(Cat(totals)), self.o.valid.eq(delay_valid(m, valid, 2))]
