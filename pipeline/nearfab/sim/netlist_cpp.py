"""Turns a flat Yosys netlist into a cycle-by-cycle C++ model.

Registers on a second clock must come as clk2fflogic leaves them: logic that looks for that clock's
edges, around $ff cells. Those take their inputs at every event, of either clock.

Every value is a plain 64-bit integer and every function is short, because compile time is most of
a simulation's cost: CXXRTL's templates take the compiler minutes for a mid-sized accelerator.

In a design that is mostly idle, each register has a function of its own, and a bit of `stale`. The
function runs only if something that it reads has changed.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nearfab.core.errors import BadInput

Bit = int | str
"""A net's number, or one of the constants "0", "1", "x" and "z"."""
Bits = list[Bit]
Json = dict[str, Any]

WORD = 64
PORT_WORD = 32
LINES_PER_FUNCTION = 150
SPI_CLOCK_TO_LOGIC = "clk2fflogic i:*spi_sck %co*:-[Q] t:$*dff* t:$_*DFF* %u %i"
"""The Yosys command for the one other clock that a design can have."""

_BITWISE = {"$and": "{} & {}", "$or": "{} | {}", "$xor": "{} ^ {}", "$xnor": "~({} ^ {})"}
_BITWISE |= {"$not": "~{}", "$pos": "{}"}
_ARITHMETIC = {"$add": "{} + {}", "$sub": "{} - {}", "$mul": "{} * {}", "$neg": "-{}"}
_ORDER = {"$lt": "<", "$le": "<=", "$gt": ">", "$ge": ">="}
_TRUTH = {"$reduce_or": "{}", "$reduce_bool": "{}", "$logic_not": "!{}"}
_TRUTH |= {"$logic_and": "{} & {}", "$logic_or": "{} | {}"}

_HEADER = """\
#pragma once
#include <cstdint>
struct Design {{
{ports}
    // Brings the outputs up to date with the inputs.
    void settle();
    // A rising clock edge, then settle(). Returns whether any register or memory changed.
    bool tick();
    // Call this before changing another clock or its reset, and settle() afterwards.
    void before_other_clock();
    Design();

    uint64_t state[2][{registers}], memory[{memory}] = {{}};
    int current = 0;
    uint64_t stale[{stale_words}] = {{}};
    uint32_t seen[{inputs}] = {{}};
}};
"""
_SOURCE = """\
#include <cstring>
#include "design.h"
typedef uint64_t u;
template <int N> static inline u shifted(const u (&words)[N], u by) {{
    u at = by / 64, low = at < N ? words[at] : 0, high = at + 1 < N ? words[at + 1] : 0;
    return low >> by % 64 | high << 1 << (63 - by % 64);
}}
#define PART static __attribute__((noinline)) bool
{tables}
{functions}
Design::Design() {{
    static const u initial[] = {{{initial}}};
    memcpy(state[0], initial, sizeof initial);
{fills}
{start}
    settle();
}}
void Design::settle() {{
    const u *s = state[current];
    u *n = nullptr;
{settle}
}}
bool Design::tick() {{
    const u *s = state[current];
    u *n = state[current ^= 1];
    bool changed = false;
{tick}
    settle();
    return changed{compare};
}}
void Design::before_other_clock() {{
    const u *s = state[current];
    u *n = state[current ^= 1];
    memcpy(n, s, sizeof state[0]);
{sample}
}}
"""
_RUN_STALE = """\
    static bool (*const parts[])(Design &, const u *, u *) = {{{parts}}};
    u due[sizeof stale / 8];
    memcpy(due, stale, sizeof stale), memset(stale, 0, sizeof stale);
    for (unsigned word = 0; word < sizeof stale / 8; word++)
        for (u bits = due[word]; bits; bits &= bits - 1)
            parts[64 * word + __builtin_ctzll(bits)](*this, s, n);
    for (u word : stale) changed |= word != 0;"""


def translate(module: Json, mostly_idle: bool = False) -> tuple[str, str]:
    """design.h and design.cpp. Each port is a member: an array of 32-bit words, lowest first."""
    return _Model(module, mostly_idle).texts()


@dataclass(frozen=True, eq=False)
class _Value:
    """Up to 64 nets that are computed together, with every higher bit zero."""

    width: int
    expression: Callable[[_Function], str]
    source: str = ""
    """The port, register or memory that it is read from, if any."""


@dataclass
class _Function:
    """Computes what it needs from the ports and the state, and shares nothing with another."""

    drivers: dict[Bit, tuple[_Value, int]]
    lines: list[str] = field(default_factory=list)
    names: dict[_Value, str] = field(default_factory=dict)
    sources: set[str] = field(default_factory=set)

    def name(self, value: _Value) -> str:
        if value not in self.names:
            expression = value.expression(self)
            self.sources.add(value.source)
            self.names[value] = f"v{len(self.names)}"
            self.lines.append(f"u {self.names[value]} = {expression};")
        return self.names[value]

    def read(self, bits: Bits) -> str:
        """Up to 64 nets as one integer."""
        constant = sum(1 << at for at, bit in enumerate(bits) if bit == "1")
        parts, at = [f"{constant}ull"] if constant else [], 0
        while at < len(bits):
            if bits[at] not in self.drivers:
                at += 1
                continue
            value, low = self.drivers[bits[at]]
            end = at + 1
            while end < len(bits) and self.drivers.get(bits[end]) == (value, low + end - at):
                end += 1
            run = end - at
            while end < len(bits) and bits[end] == bits[end - 1]:
                end += 1
            part = self.name(value)
            if end - at > run:
                part = (
                    f"((int64_t)({part} << {WORD - low - run}) >> {WORD - run} & {_mask(end - at)})"
                )
            else:
                part = f"({part} >> {low})" if low else part
                part = f"({part} & {_mask(run)})" if low + run < value.width else part
            parts.append(f"{part} << {at}" if at else part)
            at = end
        return f"({' | '.join(parts) or '0ull'})"

    def any(self, bits: Bits) -> str:
        return f"(0 != ({' | '.join(self.read(word) for word in _words(bits)) or 0}))"


class _Model:
    def __init__(self, module: Json, mostly_idle: bool) -> None:
        self._module, self._mostly_idle = module, mostly_idle
        self._drivers: dict[Bit, tuple[_Value, int]] = {}
        self._clocks: set[tuple[Bit, int]] = set()
        self._registers: list[tuple[Bits, Bits]] = []
        self._unclocked: set[int] = set()
        self._writes: dict[str, list[Callable[[_Function], str]]] = {}
        self._tables: list[str] = []
        self._fills: list[str] = []
        self._memory_words = 0
        for name, word, bits in self._ports("input"):
            self._drive(bits, lambda f, at=f"d.{name}[{word}]": at, True, f"{name}[{word}]")
        for cell in module["cells"].values():
            self._add(cell["type"], cell["connections"], numbers(cell["parameters"]))
        if len(self._clocks) > 1 or any(not rising for _, rising in self._clocks):
            raise BadInput("Only a design that uses the rising edge of one clock can be simulated.")

    def texts(self) -> tuple[str, str]:
        outputs = [(f"d.{name}[{word}]", bits) for name, word, bits in self._ports("output")]
        updates: tuple[list[tuple[str, Bits]], ...] = ([], [])
        for at, (_, after) in enumerate(self._registers):
            updates[at in self._unclocked].append((f"n[{at}]", after))
        settle = self._functions(outputs)
        clocked, sample = map(self._tracked if self._mostly_idle else self._functions, updates)
        tick = [*sample, *clocked, *self._write_functions()]
        parts = [f"part{at}" for at in range(len(settle) + len(tick))]
        calls = [f"{part}(*this, s, n);" for part in parts]
        inputs = [f"{name}[{word}]" for name, word, _ in self._ports("input")]
        ticks = [f"changed |= {call}" for call in calls[len(settle) :]]
        if self._mostly_idle:
            ticks = [
                f"if (Design &d = *this; seen[{at}] != {port}) {{ seen[{at}] = {port}; @{port}@ }}"
                for at, port in enumerate(inputs)
            ] + [_RUN_STALE.format(parts=", ".join(parts[len(settle) :]))]
        ones = ones_at_start(self._module)
        initial = [sum((bit in ones) << at for at, bit in enumerate(q)) for q, _ in self._registers]
        header = _HEADER.format(
            ports="\n".join(
                f"    uint32_t {name}[{len(_words(port['bits'], PORT_WORD))}] = {{}};"
                for name, port in self._module["ports"].items()
            ),
            registers=max(len(self._registers), 1),
            memory=max(self._memory_words, 1),
            stale_words=len(tick) // WORD + 1,
            inputs=len(inputs),
        )
        source = _SOURCE.format(
            tables="\n".join(self._tables),
            functions="\n".join(
                f"PART part{at}(Design &d, const u *s, u *__restrict n) {{\nbool changed = false;\n"
                + "\n".join(function.lines)
                + "\nreturn changed;\n}"
                for at, function in enumerate(settle + tick)
            ),
            initial=_array(initial or [0]),
            fills="\n".join(self._fills),
            settle="\n".join(calls[: len(settle)]),
            sample="\n".join(calls[len(settle) :][: len(sample)]),
            tick="\n".join(ticks),
            start=f"for (int at = 0; at < {len(tick)}; at++) stale[at / 64] |= 1ull << at % 64;",
            compare="" if self._mostly_idle else " || memcmp(s, n, sizeof state[0])",
        )
        return header, _with_marks(source, tick if self._mostly_idle else [])

    def _ports(self, direction: str) -> Iterator[tuple[str, int, Bits]]:
        for name, port in self._module["ports"].items():
            if port["direction"] == direction:
                for word, bits in enumerate(_words(port["bits"], PORT_WORD)):
                    yield name, word, bits

    def _functions(self, assignments: list[tuple[str, Bits]]) -> list[_Function]:
        functions = [_Function(self._drivers)]
        for target, bits in assignments:
            if len(functions[-1].lines) > LINES_PER_FUNCTION:
                functions.append(_Function(self._drivers))
            source = functions[-1].read(bits)
            functions[-1].lines.append(f"{target} = {source};")
        return functions

    def _tracked(self, assignments: list[tuple[str, Bits]]) -> list[_Function]:
        """Each runs once more after its register changes, so both copies of the state agree."""
        functions = []
        for target, bits in assignments:
            before = f"s{target[1:]}"
            functions.append(function := _Function(self._drivers, sources={before}))
            after = function.read(bits)
            function.lines.append(f"if (({target} = {after}) != {before}) {{ @{before}@ }}")
        return functions

    def _write_functions(self) -> list[_Function]:
        """They run last. If a write follows from a read, all reads come before any write."""

        def together(writes: list[Callable[[_Function], str]]) -> _Function:
            function = _Function(self._drivers)
            statements = [write(function) for write in writes]
            function.lines += statements
            return function

        whole = together([write for writes in self._writes.values() for write in writes])
        if self._mostly_idle and whole.sources.isdisjoint(self._writes):
            return [together(writes) for writes in self._writes.values()] or [whole]
        return [whole]

    def _drive(
        self, bits: Bits, expression: Callable[..., str], masked: bool = False, source: str = ""
    ) -> None:
        def within_width(function: _Function) -> str:
            return f"({expression(function)}) & {_mask(len(bits))}"

        value = _Value(len(bits), within_width if masked else expression, source)
        self._drivers.update((bit, (value, at)) for at, bit in enumerate(bits))

    def _add(self, kind: str, pins: dict[str, Bits], settings: Json) -> None:
        if kind == "$mem_v2":
            self._add_memory(pins, settings)
        elif kind in ("$dff", "$ff"):
            for now, after in zip(_words(pins["Q"]), _words(pins["D"]), strict=True):
                at = len(self._registers)
                if kind == "$ff":
                    self._unclocked.add(at)
                else:
                    self._clocks.add((pins["CLK"][0], settings["CLK_POLARITY"]))
                self._drive(now, lambda f, at=at: f"s[{at}]", source=f"s[{at}]")
                self._registers.append((now, after))
        elif not kind.startswith("$") or "Y" not in pins:
            raise BadInput(f"The simulator has no model for a {kind} cell.")
        else:
            for word, bits in enumerate(_words(pins["Y"])):
                self._drive(
                    bits,
                    lambda f, low=word * WORD: _cell(f, kind, pins, settings, low),
                    masked=kind not in ("$mux", "$pmux", "$and", "$or", "$eq", *_TRUTH),
                )

    def _add_memory(self, pins: dict[str, Bits], settings: Json) -> None:
        depth, width = settings["SIZE"], settings["WIDTH"]
        contents = settings["INIT"].replace("x", "0")[::-1].ljust(depth * width, "0")
        reads = zip(*(ports_of(pins, "RD", pin, settings) for pin in ("ADDR", "DATA")), strict=True)
        writes = zip(
            *(ports_of(pins, "WR", pin, settings) for pin in ("ADDR", "DATA", "EN")), strict=True
        )
        readers, writers = list(reads), list(writes)
        polarities = settings["WR_CLK_POLARITY"]
        self._clocks |= {(clock, polarities >> at & 1) for at, clock in enumerate(pins["WR_CLK"])}
        for low in range(0, width, WORD):
            part, size = slice(low, low + WORD), min(WORD, width - low)
            words = [
                int(contents[at : at + size][::-1], 2) for at in range(low, depth * width, width)
            ]
            place = table = f"table{len(self._tables)}"
            if any(words) or not writers:
                self._tables.append(f"static const u {table}[] = {{{_array(words)}}};")
            if writers:
                place = f"(d.memory + {self._memory_words})"
                if any(words):
                    self._fills.append(
                        f"memcpy(memory + {self._memory_words}, {table}, sizeof {table});"
                    )
                self._memory_words += depth
            memory = _Memory(place, depth, settings["OFFSET"])
            for address, data in readers:
                self._drive(data[part], memory.reader(address), source=place)
            if writers:
                self._writes[place] = [
                    memory.writer(at, data[part], mask[part]) for at, data, mask in writers
                ]


@dataclass(frozen=True)
class _Memory:
    """Up to 64 columns of a memory."""

    place: str
    depth: int
    offset: int

    def reader(self, address: Bits) -> Callable[[_Function], str]:
        def expression(f: _Function) -> str:
            at = f"{f.read(address)} - {self.offset}"
            return f"{at} < {self.depth} ? {self.place}[{at}] : 0"

        return expression

    def writer(self, address: Bits, data: Bits, mask: Bits) -> Callable[[_Function], str]:
        return lambda f: (
            f"if (u mask = {f.read(mask)}, at = {f.read(address)} - {self.offset}; "
            f"mask && at < {self.depth}) {{ u flip = ({self.place}[at] ^ {f.read(data)}) & mask; "
            f"{self.place}[at] ^= flip; if (flip) {{ changed = true; @{self.place}@ }} }}"
        )


def _with_marks(source: str, functions: list[_Function]) -> str:
    """Replaces each @name@ with statements that make the functions which read it stale."""
    readers: dict[str, Counter[int]] = defaultdict(Counter)
    for at, function in enumerate(functions):
        for name in function.sources:
            readers[name][at // WORD] |= 1 << at % WORD

    def marks(found: re.Match[str]) -> str:
        return "".join(f"d.stale[{at}] |= {bits:#x}ull;" for at, bits in readers[found[1]].items())

    return re.sub("@(.*?)@", marks, source)


def _cell(f: _Function, kind: str, pins: dict[str, Bits], settings: Json, low: int) -> str:
    """Bits `low` and up of a cell's output. The caller drops those beyond its width."""
    width, part = len(pins["Y"]), slice(low, low + WORD)
    names = [name for name in "AB" if name in pins]
    signed = all(settings.get(f"{name}_SIGNED") for name in names)

    def operands(size: int) -> list[Bits]:
        return [_extended(pins[name], size, signed) for name in names]

    if kind in ("$mux", "$pmux"):
        choices = zip(pins["S"], _words(pins["B"], width), strict=True)
        chosen = " | ".join(f"-{f.read([on])} & {f.read(bits[part])}" for on, bits in choices)
        return f"{chosen} | ((u){f.any(pins['S'])} - 1) & {f.read(pins['A'][part])}"
    if kind in _BITWISE or (kind in _ARITHMETIC and width <= WORD):
        template = (_BITWISE | _ARITHMETIC)[kind]
        return template.format(*(f.read(bits[part]) for bits in operands(width)))
    if kind in _TRUTH:
        return "0" if low else _TRUTH[kind].format(*(f.any(pins[name]) for name in names))
    widest = max(len(pins[name]) for name in names)
    if kind in ("$eq", "$eqx", "$ne", "$reduce_and"):
        ones: Bits = ["1"] * widest
        first, second = [*operands(widest), ones][:2]
        pairs = zip(_words(first), _words(second), strict=True)
        equal = " & ".join(f"({f.read(a)} == {f.read(b)})" for a, b in pairs)
        return "0" if low else f"{'!' * (kind == '$ne')}({equal})"
    if kind == "$reduce_xor" and width <= WORD:
        return f"__builtin_parityll({' ^ '.join(map(f.read, _words(pins['A'])))})"
    if kind in _ORDER and max(widest, width) <= WORD:
        cast = "(int64_t)" * signed
        return f" {_ORDER[kind]} ".join(cast + f.read(bits) for bits in operands(WORD))
    if kind in ("$shr", "$shift", "$shiftx", "$shl", "$sshl") and not settings["B_SIGNED"]:
        value = _extended(pins["A"], max(len(pins["A"]), width), settings["A_SIGNED"])
        by = f.read(pins["B"])
        if kind not in ("$shl", "$sshl"):
            words = [f.read(word) for word in _words(value)]
            return f"shifted<{len(words)}>({{{', '.join(words)}}}, {by} + {low})"
        if width <= WORD:
            return f"{by} < {WORD} ? {f.read(value[:WORD])} << {by} : 0"
    raise BadInput(f"The simulator has no model for a {width}-bit {kind} cell.")


def ones_at_start(module: Json) -> set[Bit]:
    return {
        bit
        for net in module["netnames"].values()
        for bit, digit in zip(net["bits"], net["attributes"].get("init", "")[::-1], strict=False)
        if digit == "1"
    }


def numbers(parameters: Json) -> Json:
    return {
        name: value if name in ("INIT", "MEMID") else int(value.replace("x", "0").strip() or "0", 2)
        for name, value in parameters.items()
    }


def ports_of(pins: dict[str, Bits], side: str, pin: str, settings: Json) -> list[Bits]:
    bits, count = pins[f"{side}_{pin}"], settings[f"{side}_PORTS"]
    return [bits[at * len(bits) // count : (at + 1) * len(bits) // count] for at in range(count)]


def _words(bits: Bits, size: int = WORD) -> list[Bits]:
    return [bits[at : at + size] for at in range(0, len(bits), size)]


def _extended(bits: Bits, width: int, signed: bool) -> Bits:
    return (bits + (bits[-1:] if signed and bits else ["0"]) * width)[:width]


def _mask(width: int) -> str:
    return f"{(1 << width) - 1:#x}ull"


def _array(values: list[int]) -> str:
    return ",".join(f"{value:#x}" for value in values)
