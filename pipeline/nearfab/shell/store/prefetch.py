"""The FIFO through which the streamed part runs ahead of the engine."""

from amaranth import Cat, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2, exact_log2


class Prefetch(wiring.Component):
    """`room` falls while there is still space for `slack` - 1 words. `slack` is a power of two."""

    def __init__(self, width: int, words: int, slack: int) -> None:
        self._depth, self._slack = 1 << ceil_log2(max(words, 2 * slack)), slack
        super().__init__(
            {
                "i": In(stream.Signature(width, always_ready=True)),
                "room": Out(1),
                "o": Out(stream.Signature(width)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.submodules.ram = ram = Memory(
            shape=len(self.i.payload), depth=self._depth, init=[], attrs={"no_rw_check": 1}
        )
        writer, reader = ram.write_port(), ram.read_port()
        # The number of words in the RAM less one, so that its sign says "empty".
        level = Signal(range(-1, self._depth), init=-1)
        free = ~self.o.valid | self.o.ready
        take = free & ~level[-1]
        m.d.comb += [
            writer.data.eq(self.i.payload),
            writer.en.eq(self.i.valid),
            reader.en.eq(free),
            self.o.payload.eq(reader.data),
        ]
        with m.If(self.i.valid):
            m.d.sync += writer.addr.eq(writer.addr + 1)
        with m.If(take):
            m.d.sync += reader.addr.eq(reader.addr + 1)
        with m.If(take != self.i.valid):
            m.d.sync += level.eq(level + Cat(1, (~self.i.valid).replicate(len(level) - 1)))
        m.d.sync += [
            self.o.valid.eq(take | ~free),
            self.room.eq(level[-1] | ~level[exact_log2(self._slack) : -1].all()),
        ]
        return m
