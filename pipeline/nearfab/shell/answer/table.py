"""What the answer gateware knows of a model: its thresholds and its class names, as one table.

The table starts with one byte for each bit of a word, lowest first. Bit n of those bytes belongs to
threshold n. Then come lines of text: the one for "not sure", and one for each class.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from amaranth.utils import bits_for, ceil_log2

from nearfab.core.certainty import NOT_SURE, Certainty, most_structure
from nearfab.core.ports import CorePorts

LINE_END = b"\r\n"
_BLOCK_BYTES = 512
"""The smallest block RAM of any family, which is what the planner leaves free."""
_LONGEST_NAME, _SHORTEST_CUT_NAME = 64, 6
_LEAST_CLASS_BITS = 8


@dataclass(frozen=True)
class Meaning:
    """What a model's logits mean. With no names, classes go by their numbers."""

    certainty: Certainty = field(default_factory=Certainty)
    names: Sequence[str] = ()


@dataclass(frozen=True)
class AnswerSpec:
    """For a core that loads its weights, nothing here but `table` follows from the model."""

    logit_bits: int
    pixels: int
    class_bits: int
    class_pins: int
    table: bytes
    loads_table: bool

    @classmethod
    def of(cls, ports: CorePorts, meaning: Meaning | None, class_pins: int) -> "AnswerSpec":
        meaning = meaning or Meaning()
        logit_bits, pixels = 8 * ports.logit_bytes, math.prod(ports.shape[:2])
        bits = word_bits(logit_bits, pixels)
        limits = meaning.certainty.in_integers(ports.logit_exponent, logit_bits, pixels)
        # The gateware compares in offset binary. A margin is a difference, so it has no offset.
        words = [limits.margin, *(limit + 2 ** (bits - 1) for limit in limits[1:])]
        table = bytes(
            sum((word >> bit & 1) << place for place, word in enumerate(words))
            for bit in range(bits)
        )
        for lines in _wordings(meaning.names, ports.classes):
            text = b"".join(line + LINE_END for line in (NOT_SURE.encode(), *lines))
            if len(table + text) <= _BLOCK_BYTES:
                break
        size = max(_BLOCK_BYTES, 2 ** ceil_log2(len(table + text)))
        class_bits = bits_for(ports.classes)
        if ports.program:
            class_bits = max(class_bits, _LEAST_CLASS_BITS)
        table = (table + text).ljust(size, b"\0")
        return cls(logit_bits, pixels, class_bits, class_pins, table, bool(ports.program))

    @property
    def word_bits(self) -> int:
        return word_bits(self.logit_bits, self.pixels)

    @property
    def built_in(self) -> bytes:
        """All that the gateware follows from, for the design's hash."""
        sizes = b"%d %d %d " % (self.class_bits, self.class_pins, len(self.table))
        return sizes + self.table * (not self.loads_table)


def word_bits(logit_bits: int, pixels: int) -> int:
    """Holds a logit, and the structure of any frame."""
    return max(logit_bits, bits_for(-most_structure(pixels)))


def _wordings(names: Sequence[str], classes: int) -> Iterator[list[bytes]]:
    """The best first: whole names, then names cut ever shorter while they differ, then numbers."""
    # A control character could end the line, or give orders to a terminal.
    plain = ["".join(each if each.isprintable() else " " for each in name) for name in names]
    for length in range(_LONGEST_NAME, _SHORTEST_CUT_NAME - 1, -1):
        cut = [name.encode()[:length].decode(errors="ignore").encode() for name in plain]
        if len(set(cut)) == classes:
            yield cut
    yield [b"%d" % number for number in range(classes)]
