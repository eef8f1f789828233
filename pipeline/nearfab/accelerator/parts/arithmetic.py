"""Pipelined arithmetic, one adder to a stage, each exactly as wide as its result needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from amaranth.hdl import Cat, Const, Module, Shape, Signal, Value

from nearfab.core.integer import Span, signed_digits


@dataclass(frozen=True)
class Term:
    """`value` << `shift`, negated if `negative`, `time` cycles after the inputs."""

    value: Value
    span: Span
    time: int = 0
    shift: int = 0
    negative: bool = False


def levels(terms: int) -> int:
    """The depth of a tree of two-input operations."""
    return (terms - 1).bit_length()


def stages(terms: int, chained: bool) -> int:
    """The cycles that `add_up` takes for terms that are alike."""
    return terms.bit_length() - 1 if chained else levels(terms)


def shape_of(span: Span) -> Shape:
    return Shape(span.bits, span.signed)


def resized(value: Value, width: int) -> Value:
    padding = value[-1] if value.shape().signed else Const(0, 1)
    return Cat(value, padding.replicate(max(width - len(value), 0)))[:width]


def register(m: Module, value: Value, span: Span | None = None) -> Signal:
    """Data needs no reset: it means nothing until the valid bit beside it is set."""
    held = Signal(value.shape() if span is None else shape_of(span), reset_less=True, name="r")
    m.d.sync += held.eq(value)
    return held


def delay(m: Module, value: Value, cycles: int) -> Value:
    for _ in range(0 if isinstance(value, Const) else cycles):
        value = register(m, value)
    return value


def delay_valid(m: Module, valid: Value, cycles: int) -> Value:
    for _ in range(cycles):
        later = Signal(name="valid")
        m.d.sync += later.eq(valid)
        valid = later
    return valid


def aligned(m: Module, terms: Sequence[Term]) -> tuple[list[Value], int]:
    """The terms' values in one and the same cycle, and that cycle."""
    time = max(term.time for term in terms)
    return [delay(m, term.value, time - term.time) for term in terms], time


def times(term: Term, factor: int) -> list[Term]:
    """Terms that add up to `term` times a constant."""
    return [
        replace(term, shift=term.shift + place, negative=term.negative != (digit < 0))
        for digit, place in signed_digits(factor)
    ]


def add_up(m: Module, terms: Iterable[Term], chained: bool = False) -> Term:
    """The sum, neither shifted nor negated. Each term joins the tree as soon as it is ready.

    `chained` lets a stage have two adders in a row, so that an odd term need not wait.
    """
    terms = list(terms) or [Term(Const(0), Span(0, 0))]
    while len(terms) > 1:
        now = min(term.time for term in terms)
        # Neighbours in this order have like shifts and signs, so their sums stay narrow.
        ready = sorted((t for t in terms if t.time == now), key=lambda t: (t.shift, t.negative))
        terms = [term for term in terms if term.time > now]
        if chained:
            ready = _evened(m, ready)
        if len(ready) % 2:
            odd = ready.pop()
            terms.append(replace(odd, value=delay(m, odd.value, 1), time=now + 1))
        for at in range(0, len(ready), 2):
            total = _add(*ready[at : at + 2])
            terms.append(replace(total, value=register(m, total.value, total.span), time=now + 1))
    (total,) = terms
    if total.negative:
        span = total.span * -1
        total = Term(register(m, -total.value, span), span, total.time + 1, total.shift)
    return Term(total.value.shift_left(total.shift), total.span * (1 << total.shift), total.time)


def _evened(m: Module, terms: list[Term]) -> list[Term]:
    """Adds two terms at once wherever that leaves an even number with the same shift."""

    def even(group: list[Term]) -> list[Term]:
        if len(group) % 2 == 0 or len(group) == 1:
            return group
        early = _add(*group[:2])
        # Kept, or synthesis would merge the two adders into one of half as many LUTs again.
        held = Signal(shape_of(early.span), attrs={"keep": 1}, name="early")
        m.d.comb += held.eq(early.value)
        return [replace(early, value=held), *group[2:]]

    groups = [list(group) for _, group in groupby(terms, key=lambda term: term.shift)]
    alone = [group[0] for group in groups if len(group) == 1]
    return [term for group in groups if len(group) > 1 for term in even(group)] + even(alone)


def _add(low: Term, high: Term) -> Term:
    gap = high.shift - low.shift
    other, other_span = high.value.shift_left(gap), high.span * (1 << gap)
    if low.negative == high.negative:
        value, span = low.value + other, low.span + other_span
    elif high.negative:
        value, span = low.value - other, low.span + other_span * -1
    else:
        value, span = other - low.value, other_span + low.span * -1
    return Term(value, span, low.time, low.shift, low.negative and high.negative)
