"""The FIFO through which the streamed part runs ahead of the engine."""

from amaranth import Cat, Module, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.memory import Memory
from amaranth.lib.wiring import In, Out
from amaranth.utils import ceil_log2, exact_log2

from nearfab.accelerator.parts.arithmetic import delay


class Prefetch(wiring.Component):
    """`room` falls while there is still space for `slack` - 1 words. `slack` is a power of two.

    With a `latency` of 2, the RAM's output gets a register of its own.
    """

    def __init__(self, width: int, words: int, slack: int, latency: int) -> None:
        self._latency = latency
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
        ]
        with m.If(self.i.valid):
            m.d.sync += writer.addr.eq(writer.addr + 1)
        with m.If(take):
            m.d.sync += reader.addr.eq(reader.addr + 1)
        with m.If(take != self.i.valid):
            m.d.sync += level.eq(level + Cat(1, (~self.i.valid).replicate(len(level) - 1)))
        m.d.sync += self.room.eq(level[-1] | ~level[exact_log2(self._slack) : -1].all())

        word, valid = reader.data, Signal(self._latency)
        with m.If(free):
            m.d.sync += valid.eq(Cat(~level[-1], valid))
            word = delay(m, word, self._latency - 1)
        m.d.comb += [self.o.payload.eq(word), self.o.valid.eq(valid[-1])]
        return m
