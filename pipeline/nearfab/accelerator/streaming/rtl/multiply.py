"""The matrix-vector multiplier: words in, biased totals out."""

import numpy as np
from amaranth.hdl import Cat, Module, Mux, Signal, Value

from nearfab.accelerator.parts.arithmetic import (
    add_up,
    aligned,
    delay,
    delay_valid,
    register,
    shape_of,
)
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.parts.dsps import within
from nearfab.accelerator.streaming.multiply import Multiply
from nearfab.accelerator.streaming.rtl import products
from nearfab.accelerator.streaming.rtl.flow import Piece, lanes_of
from nearfab.accelerator.streaming.rtl.stores import banked_table, ready_table, table
from nearfab.core.integer import Integers, Span


class Multiplier(Piece[Multiply]):
    def elaborate(self, platform: None) -> Module:
        m = Module()
        node = self.node
        weights = self._weights()
        wait = 1 if node.unrolled else node.rom_latency
        values = self._values(delay(m, self.i.data, wait))
        if node.unrolled:
            terms = products.by_constants(m, node, values, weights[0, 0])
            short = np.zeros_like(node.conv.bias)
        else:
            row = self._row(m, weights.reshape(-1, node.multipliers))
            terms = products.by_table(m, node, values, row)
            short = products.missing(node, weights).ravel()[: node.conv.layer.units]

        sums, time = aligned(m, [add_up(m, each, node.chained) for each in terms])
        assert time <= node.sum_latency, "the timing model would size stores too small"
        valid = delay_valid(m, self.i.valid, wait + time)
        span = self._sum_span(short)
        sums, valid = self._accumulate(m, sums, valid, span)
        sums, valid = self._serialise(m, sums, valid, span)
        self._add_bias(m, sums, valid, node.conv.bias + (short << node.conv.shifts))
        return m

    def _sum_span(self, short: Integers) -> Span:
        """Of the finished sums, each less its unit's `short`. On the way there, they may wrap."""
        conv, values = self.node.conv, self.node.takes.span
        ends = conv.weights[..., None] * np.array([values.low, values.high])
        return Span.around([end(ends, -1).sum(axis=(0, 1, 2)) - short for end in (np.min, np.max)])

    def _weights(self) -> Integers:
        """By fold, step, tap and output."""
        node = self.node
        rows, columns, inputs, units = node.conv.weights.shape
        high, wide = node.stacked
        split = node.conv.weights.reshape(rows // high, high, columns // wide, wide, inputs, units)
        by_step = split.transpose(0, 2, 4, 3, 1, 5).reshape(node.steps, node.taps, units)
        padded = np.pad(by_step, ((0, 0), (0, 0), (0, node.folds * node.outputs - units)))
        return padded.reshape(node.steps, node.taps, node.folds, -1).transpose(2, 0, 1, 3)

    def _row(self, m: Module, rows: Integers) -> Value:
        """The weights for each word, `rom_latency` cycles after it."""
        node = self.node
        contents = node.weight_store, rows, node.weight_bits, self.i.valid
        if node.reads_ahead:
            return ready_table(m, *contents)
        if node.bank_depth:
            return banked_table(m, *contents, node.bank_depth)
        return delay(m, table(m, *contents), node.rom_latency - 1)

    def _values(self, word: Value) -> list[list[Value]]:
        """By group and tap, in the order of `_weights`."""
        node = self.node
        stacked = node.stacked[0] * node.stacked[1]
        lanes = np.arange(node.takes.lanes).reshape(stacked, -1).T.reshape(node.groups, -1)
        view = lanes_of(node.takes, word)
        return [[view[lane] for lane in group] for group in lanes.tolist()]

    def _accumulate(
        self, m: Module, sums: list[Value], valid: Value, span: Span
    ) -> tuple[list[Value], Value]:
        if self.node.steps == 1:
            return sums, valid
        step = Loop(m, self.node.steps, valid)
        first = step.first
        totals = [Signal(shape_of(span), reset_less=True, name="total") for _ in sums]
        with m.If(valid):
            for total, addend in zip(totals, sums, strict=True):
                m.d.sync += total.eq(Mux(first, addend, total + addend))
        return [*totals], delay_valid(m, step.wraps, 1)

    def _serialise(
        self, m: Module, sums: list[Value], valid: Value, span: Span
    ) -> tuple[list[Value], Value]:
        node, lanes = self.node, self.node.lanes
        if lanes == node.outputs:
            return sums, valid
        words = node.outputs // lanes
        held = [Signal(shape_of(span), reset_less=True, name="held") for _ in sums]
        for at, (stage, total) in enumerate(zip(held, sums, strict=True)):
            behind = held[at + lanes] if at + lanes < len(held) else total
            m.d.sync += stage.eq(Mux(valid, total, behind))
        pending = Signal(words)
        m.d.sync += pending.eq(pending[1:] | valid.replicate(words))
        slot = Loop(m, node.folds * words, pending[0])
        real = slot.track(np.arange(slot.length) * lanes < node.conv.layer.units)
        return [*held[:lanes]], pending[0] & real

    def _add_bias(self, m: Module, sums: list[Value], valid: Value, bias: Integers) -> None:
        node, span = self.node, self.node.gives.span
        bits = min(Span.around(bias).signed_bits, span.bits)
        # With one shift for all units there is no choice to make, and so no cycle to wait.
        wait = int(not node.reads_ahead or node.conv.distinct_shifts > 1)
        read = table if wait else ready_table
        biases = read(m, node.bias_store, bias.reshape(-1, node.lanes), bits, valid)
        word = Loop(m, node.bias_store.depth, valid)
        totals = []
        for lane, shifts in enumerate(node.conv.shifts.reshape(-1, node.lanes).T):
            shifted, *others = (sums[lane].shift_left(int(shift)) for shift in np.unique(shifts))
            for shift, other in zip(np.unique(shifts)[1:], others, strict=True):
                shifted = Mux(word.track(shifts == shift), other, shifted)
            held = delay(m, within(m, shifted, span), wait)
            totals.append(register(m, held + biases.word_select(lane, bits).as_signed(), span))
        valid = delay_valid(m, valid, wait + 1)
        m.d.comb += [self.o.data.eq(Cat(totals)), self.o.valid.eq(valid)]
