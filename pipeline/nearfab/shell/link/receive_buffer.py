"""The queue that holds the host's bytes while the core is busy."""

from amaranth import Const, Module, Mux, Signal, Value
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from nearfab.accelerator.parts.ram import spram
from nearfab.board.protocol import CREDITS_PER_BUFFER


class ReceiveBuffer(wiring.Component):
    """A FIFO in a single-port RAM, with a `credit` for each sixteenth of it that has been read.

    It has no "full": the host sends no more than its credits allow.
    """

    def __init__(self, size: int, in_spram: bool) -> None:
        super().__init__(
            {
                "i": In(stream.Signature(8, always_ready=True)),
                "o": Out(stream.Signature(8)),
                "credit": Out(stream.Signature(0)),
            }
        )
        self._size, self._in_spram = size, in_spram

    def elaborate(self, platform: object) -> Module:
        m = Module()
        head, tail = Signal(range(self._size)), Signal(range(self._size))
        address = Signal.like(head)
        m.d.comb += address.eq(Mux(self.i.valid, head, tail))
        stored = self._ram(m, address)

        waiting, fetched = Signal(), Signal()
        m.d.sync += [
            waiting.eq(head != tail),
            fetched.eq(waiting & ~self.i.valid & ~fetched & ~self.o.valid),
        ]
        with m.If(self.i.valid):
            m.d.sync += head.eq(head + 1)
        with m.If(fetched):
            m.d.sync += [self.o.payload.eq(stored), self.o.valid.eq(1), tail.eq(tail + 1)]
        with m.Elif(self.o.ready):
            m.d.sync += self.o.valid.eq(0)

        credited = Signal(exact_log2(CREDITS_PER_BUFFER))
        m.d.sync += self.credit.valid.eq(credited != tail[-len(credited) :])
        with m.If(self.credit.valid & self.credit.ready):
            m.d.sync += [credited.eq(credited + 1), self.credit.valid.eq(0)]
        return m

    def _ram(self, m: Module, address: Value) -> Value:
        if self._in_spram:
            # The UltraPlus's big RAMs cannot be initialised, so weights have no use for them.
            return spram(m, address, self.i.payload, self.i.valid, Const(1))
        m.submodules.ram = ram = memory.Memory(
            shape=8, depth=self._size, init=[], attrs={"ram_style": "block"}
        )
        write, read = ram.write_port(), ram.read_port()
        m.d.comb += [
            write.addr.eq(address),
            write.data.eq(self.i.payload),
            write.en.eq(self.i.valid),
            read.addr.eq(address),
            read.en.eq(~self.i.valid),
        ]
        return read.data
