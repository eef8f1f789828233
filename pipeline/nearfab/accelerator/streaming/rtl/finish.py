"""What happens to each value on its own: a mean's division, a table, activation and rounding."""

from typing import TypeVar

import numpy as np
from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value, signed

from nearfab.accelerator.parts.arithmetic import Term, add_up, aligned, delay_valid, register, times
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.parts.dsps import within
from nearfab.accelerator.streaming.nodes import Divide, Finish, LookUp, Node
from nearfab.accelerator.streaming.rtl.flow import Piece, lanes_of
from nearfab.accelerator.streaming.rtl.stores import rom
from nearfab.core.integer import Span

U = TypeVar("U", bound=Node)


class _EachLane(Piece[U]):
    def elaborate(self, platform: None) -> Module:
        m = Module()
        values = lanes_of(self.node.takes, self.i.data)
        for value, result in zip(values, lanes_of(self.node.gives, self.o.data), strict=True):
            term = self._lane(m, Term(value, self.node.takes.span))
            m.d.comb += result.eq(term.value)
        assert term.time <= self.node.latency, "the timing model would size stores too small"
        m.d.comb += self.o.valid.eq(delay_valid(m, self.i.valid, term.time))
        return m

    def _lane(self, m: Module, term: Term) -> Term:
        raise NotImplementedError


class Divider(_EachLane[Divide]):
    def elaborate(self, platform: None) -> Module:
        self._chosen: list[Value] = []
        return super().elaborate(platform)

    def _lane(self, m: Module, term: Term) -> Term:
        node, pool = self.node, self.node.pool
        offset = [Term(Const(pool.offset), Span(0, pool.offset))] if pool.offset else []
        scaled = (add_up(m, times(term, factor) + offset) for factor in node.distinct)
        span = node.gives.span
        means = [
            Term(within(m, each.value.shift_right(pool.drop), span), span, each.time)
            for each in scaled
        ]
        if len(means) == 1:
            return means[0]
        (mean, *others), time = aligned(m, means)
        self._chosen = self._chosen or self._choose(m, delay_valid(m, self.i.valid, time))
        for other, chosen in zip(others, self._chosen[1:], strict=True):
            mean = Mux(chosen, other, mean)
        return Term(register(m, mean, span), span, time + 1)

    def _choose(self, m: Module, valid: Value) -> list[Value]:
        """For each distinct multiplier, whether this word's window needs it."""
        multipliers = self.node.multipliers
        column = Loop(m, multipliers.shape[1], Loop(m, self.node.words, valid).wraps)
        row = Loop(m, multipliers.shape[0], column.wraps)
        kinds, kind_of_row = np.unique(multipliers, axis=0, return_inverse=True)
        in_rows = [row.track(kind_of_row.ravel() == at) for at in range(len(kinds))]
        return [
            Cat(
                here & column.track(kind == factor)
                for here, kind in zip(in_rows, kinds, strict=True)
            ).any()
            for factor in self.node.distinct
        ]


class TableLookUp(Piece[LookUp]):
    def elaborate(self, platform: None) -> Module:
        m = Module()
        node, by_code = self.node, self.node.table.by_code
        word = Loop(m, node.choices.shape[1], self.i.valid)
        results = []
        values = lanes_of(node.takes, self.i.data)
        for value, choices, store in zip(values, node.choices, node.tables, strict=True):
            used, index = np.unique(choices, return_inverse=True)
            address = Cat(value, word.track(index))
            results.append(rom(m, store, by_code[used].reshape(-1, 1), store.width, address))
        m.d.comb += [
            self.o.data.eq(register(m, Cat(results))),
            self.o.valid.eq(delay_valid(m, self.i.valid, node.latency)),
        ]
        return m


class Finisher(_EachLane[Finish]):
    def _lane(self, m: Module, term: Term) -> Term:
        if self.node.leaks and term.span.signed:
            term = self._leak(m, term)
        elif self.node.leaks:
            term = add_up(m, times(term, self.node.tail.positive_gain))
        return self._clamp(m, self._round(m, term))

    def _leak(self, m: Module, term: Term) -> Term:
        tail = self.node.tail
        (leaked, value), time = aligned(m, [add_up(m, times(term, tail.negative_gain)), term])
        span = term.span * tail.positive_gain
        kept = value.shift_left(tail.positive_gain.bit_length() - 1)
        return Term(register(m, Mux(value[-1], leaked, kept), span), span, time + 1)

    def _round(self, m: Module, term: Term) -> Term:
        shift = self.node.tail.shift
        if shift <= 0:
            return Term(term.value.shift_left(-shift), term.span * (1 << -shift), term.time)
        value = Signal(signed(max(term.span.signed_bits, shift + 1)))
        m.d.comb += value.eq(term.value)
        span = Span(term.span.low >> shift, term.span.high >> shift)
        if not self.node.tail.rounds_to_even:
            return Term(value.shift_right(shift), span, term.time)
        up = value[shift - 1] & (value[: shift - 1].any() | value[shift])
        span += Span(0, 1)
        return Term(register(m, value.shift_right(shift) + up, span), span, term.time + 1)

    def _clamp(self, m: Module, term: Term) -> Term:
        span, value = self.node.gives.span, term.value
        clamped = value
        if term.span.high > span.high:
            clamped = Mux(_above(value, span.high), span.high, clamped)
        if term.span.low < span.low:
            clamped = Mux(
                value[-1] if span.low == 0 else _above(~value, ~span.low), span.low, clamped
            )
        return term if clamped is value else Term(register(m, clamped, span), span, term.time + 1)


def _above(value: Value, bound: int) -> Value:
    """`bound` is not negative. When it is all ones, no carry chain is needed."""
    if bound & bound + 1:
        return value > bound
    higher = value[bound.bit_length() :].any()
    return higher & ~value[-1] if value.shape().signed else higher
