"""The queue between a sensor, which cannot wait, and whatever takes its pixels."""

from amaranth import Module, Signal
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out


class Fifo(wiring.Component):
    """It gives a byte in every third cycle at most, which lets every test be a register.

    Once `overflowed` has been high, its bytes mean nothing until it is reset.
    """

    def __init__(self, depth: int) -> None:
        self._depth = depth
        super().__init__(
            {
                "i": In(stream.Signature(8, always_ready=True)),
                "o": Out(stream.Signature(8)),
                "empty": Out(1),
                "overflowed": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.ram = ram = memory.Memory(
            shape=8, depth=self._depth, init=[], attrs={"ram_style": "block", "no_rw_check": 1}
        )
        writer, reader = ram.write_port(), ram.read_port()
        head, tail = Signal(range(2 * self._depth)), Signal(range(2 * self._depth))
        level, lapped, fetch = Signal(init=1), Signal(), Signal()
        m.d.comb += [
            writer.addr.eq(head),
            writer.data.eq(self.i.payload),
            writer.en.eq(self.i.valid),
            reader.addr.eq(tail),
            reader.en.eq(fetch),
            self.o.payload.eq(reader.data),
            self.empty.eq(level & ~fetch & ~self.o.valid),
        ]
        m.d.sync += [
            level.eq(head[:-1] == tail[:-1]),
            lapped.eq(head[-1] != tail[-1]),
            self.overflowed.eq(self.overflowed | level & lapped),
            fetch.eq(~level & ~fetch & ~self.o.valid),
            self.o.valid.eq(fetch | self.o.valid & ~self.o.ready),
        ]
        with m.If(self.i.valid):
            m.d.sync += head.eq(head + 1)
        with m.If(fetch):
            m.d.sync += tail.eq(tail + 1)
        return m
