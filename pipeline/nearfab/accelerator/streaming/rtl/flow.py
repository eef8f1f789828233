"""How nodes pass words to each other.

A word is transferred in every cycle in which `valid` is high: the receiver cannot refuse it.
Backpressure goes round the pipeline instead. Each store has an output `room`, and each node that
can wait has an input `go`, which is high while every store that its words may reach has room.
"""

from typing import Generic, TypeVar

from amaranth.hdl import Value
from amaranth.lib import data, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import shape_of
from nearfab.accelerator.streaming.nodes import Node, Word

U = TypeVar("U", bound=Node)


def lanes_of(word: Word, bits: Value) -> list[Value]:
    """Signals stay plain: Amaranth names an array's elements `x[4]`, and Yosys 0.71 then joins
    such a wire to bit 4 of `x` during ECP5 synthesis."""
    return list(data.ArrayLayout(shape_of(word.span), len(bits) // word.span.bits)(bits))


def flow(word: Word) -> wiring.Signature:
    return wiring.Signature({"valid": Out(1), "data": Out(word.bits)})


class Piece(wiring.Component, Generic[U]):
    """The hardware for one of a plan's nodes, from the flow `i` to the flow `o`."""

    def __init__(self, node: U, **ports: wiring.Member) -> None:
        self.node = node
        super().__init__({"i": In(flow(node.takes)), "o": Out(flow(node.gives)), **ports})
