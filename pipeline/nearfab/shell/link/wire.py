"""What both directions of the link share: the header, the CRC and the reserved bytes."""

from amaranth import Signal, Value
from amaranth.lib import data
from amaranth.utils import exact_log2

from nearfab.board import protocol

HEADER = data.StructLayout({"number": protocol.NUMBER_BITS, "burst": 1, "control": 1})


def crc_register() -> Signal:
    return Signal(16, init=protocol.CRC_START, name="crc")


def crc_after(crc: Value, byte: Value) -> Value:
    """One byte of x^16 + x^12 + x^5 + 1. Factored, it is smaller than amaranth.lib.crc's matrix."""
    top = crc[8:] ^ byte
    top ^= top.shift_right(4)
    return crc.shift_left(8) ^ top.shift_left(12) ^ top.shift_left(5) ^ top


def is_reserved(byte: Value, first: int = protocol.END) -> Value:
    """Whether it is one of the values from `first` to RESET."""
    low_bits = exact_log2(protocol.RESET + 1 - first)
    return byte[low_bits:] == first >> low_bits


def flipped_if(escaped: Value, byte: Value) -> Value:
    return byte ^ escaped.shift_left(protocol.ESCAPE_FLIP.bit_length() - 1)
