"""The steps on single values: their gateware, and beside it what each takes."""

from dataclasses import astuple, dataclass

import numpy as np
from amaranth.hdl import Cat, Const, Module, Value

from nearfab.accelerator.parts.arithmetic import Term, add_up, delay, delay_valid, levels, shape_of
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.parts.dsps import DSP_PORT_BITS, WIDE_LATENCY, wide_product, within
from nearfab.accelerator.parts.ram import BlockRam
from nearfab.accelerator.streaming.nodes import Finish, Word
from nearfab.accelerator.streaming.rtl.finish import Finisher
from nearfab.accelerator.systolic.chain import Affine, Step
from nearfab.core.integer import Integers, IntegerTable, Span, Tail
from nearfab.toolchain.families.fabric import Fabric

_PIECE_BITS = DSP_PORT_BITS - 1
"""A DSP's operands are signed, and all but the top piece of a number are not."""

Flow = tuple[Value, Value]
"""A valid bit and a value. Nothing can refuse one."""


@dataclass(frozen=True)
class Cost:
    cycles: int = 0
    luts: int = 0
    dsps: int = 0
    brams: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(mine + its for mine, its in zip(astuple(self), astuple(other), strict=True)))


class Constants:
    """Gives the next of `values` for each `valid`, round and round, `latency` cycles later."""

    def __init__(self, fabric: Fabric, values: Integers) -> None:
        self._values, self.span = values, Span.around(values)
        self._ram = BlockRam(fabric, self.span.bits, len(values)) if np.ptp(values) else None
        self.latency, self.blocks = (self._ram.latency, self._ram.blocks) if self._ram else (0, 0)

    def build(self, m: Module, valid: Value, latency: int) -> Value:
        if not self._ram:
            return Const(int(self._values[0]), shape_of(self.span))
        address = Loop(m, len(self._values), valid).count
        words = (self._values % (1 << self.span.bits)).tolist()
        word = self._ram.build(m, address, None, words)
        return delay(m, within(m, word, self.span), latency - self.latency)


class Scaler:
    """value x gain + bias, with the next gain and bias for each value."""

    def __init__(self, fabric: Fabric, takes: Span, gains: Integers, biases: Integers) -> None:
        self._takes, self._multiplies = takes, bool((gains != 1).any())
        self._gains, self._biases = Constants(fabric, gains), Constants(fabric, biases)
        self._lookup = max(self._gains.latency, self._biases.latency)

    @property
    def cost(self) -> Cost:
        takes, gains = self._takes, self._gains.span
        dsps = len(_places(takes)) * len(_places(gains)) * self._multiplies
        cycles = self._lookup + WIDE_LATENCY * self._multiplies + levels(max(dsps, 1) + 1)
        luts = max(dsps, 1) * (takes * gains).signed_bits + 40
        return Cost(cycles, luts, dsps, self._gains.blocks + self._biases.blocks)

    def build(self, m: Module, valid: Value, value: Value) -> Flow:
        value = delay(m, within(m, value, self._takes), self._lookup)
        terms, time = [Term(value, self._takes)], WIDE_LATENCY * self._multiplies
        if self._multiplies:
            gain = self._gains.build(m, valid, self._lookup)
            terms = [
                _product(m, first, second)
                for first in _pieces(value, self._takes)
                for second in _pieces(gain, self._gains.span)
            ]
        bias = self._biases.build(m, delay_valid(m, valid, time), self._lookup)
        total = add_up(m, [*terms, Term(bias, self._biases.span, time)])
        return delay_valid(m, valid, self._lookup + total.time), total.value


def _places(span: Span) -> range:
    return range(0, max(span.signed_bits - 1, 1), _PIECE_BITS)


def _pieces(value: Value, span: Span) -> list[Term]:
    *lower, top = _places(span)
    whole = Span(0, (1 << _PIECE_BITS) - 1)
    pieces = [Term(value[place : place + _PIECE_BITS], whole, shift=place) for place in lower]
    rest = Span(span.low >> top, span.high >> top)
    return [*pieces, Term(value.shift_right(top), rest, shift=top)]


def _product(m: Module, first: Term, second: Term) -> Term:
    span = first.span * second.span
    bits, time = wide_product(m, first.value, second.value, span.signed_bits)
    return Term(within(m, bits, span), span, time, first.shift + second.shift)


def finish(m: Module, tail: Tail, valid: Value, total: Value) -> Flow:
    m.submodules += (finisher := Finisher(Finish(Word(tail.total, 1), tail)))
    m.d.comb += [finisher.i.valid.eq(valid), finisher.i.data.eq(total)]
    return finisher.o.valid, within(m, finisher.o.data, tail.result.span)


def finish_cost(tail: Tail) -> Cost:
    node, total, result = Finish(Word(tail.total, 1), tail), tail.total, tail.result.span
    rounds, fraction = tail.rounds_to_even and tail.shift > 0, 2.0**-tail.shift
    low, high = total.low * tail.negative_gain, total.high * tail.positive_gain
    clamps = low * fraction < result.low or high * fraction >= result.high + 1 - rounds
    cycles = node.leaks * (levels(tail.negative_gain.bit_count()) + 1) + rounds + clamps
    return Cost(cycles, (1 + 2 * node.leaks) * total.bits + 2 * result.bits)


def build_steps(m: Module, fabric: Fabric, steps: list[Step], valid: Value, value: Value) -> Flow:
    for step in steps:
        if isinstance(step, Affine):
            valid, value = finish(m, step.tail, *_scaler(fabric, step).build(m, valid, value))
        else:
            valid, value = _look_up(m, fabric, step, valid, value)
    return valid, value


def steps_cost(fabric: Fabric, steps: list[Step]) -> Cost:
    def cost(step: Step) -> Cost:
        if isinstance(step, Affine):
            return _scaler(fabric, step).cost + finish_cost(step.tail)
        choice, ram = Constants(fabric, step.choice), _table_ram(fabric, step)
        return Cost(choice.latency + ram.latency, 40, brams=choice.blocks + ram.blocks)

    return sum(map(cost, steps), Cost())


def _scaler(fabric: Fabric, step: Affine) -> Scaler:
    return Scaler(fabric, step.takes, step.gains, step.biases)


def _table_ram(fabric: Fabric, step: IntegerTable) -> BlockRam:
    return BlockRam(fabric, step.tail.total.bits, len(step.tables) << step.inputs[0].span.bits)


def _look_up(m: Module, fabric: Fabric, step: IntegerTable, valid: Value, value: Value) -> Flow:
    takes, gives = step.inputs[0].span, step.tail.total
    choice, ram = Constants(fabric, step.choice), _table_ram(fabric, step)
    words = step.by_code.ravel() % (1 << gives.bits)
    code = delay(m, within(m, value, takes), choice.latency)
    word = ram.build(m, Cat(code, choice.build(m, valid, choice.latency)), None, words.tolist())
    return delay_valid(m, valid, choice.latency + ram.latency), within(m, word, gives)
