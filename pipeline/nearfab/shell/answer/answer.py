"""Finds a frame's class, applies the rule of `core.certainty`, and tells the result.

A camera leaves plenty of time between frames and little room on the chip, so words are compared
one bit in each cycle, lowest first. A logit takes two such passes.
"""

from amaranth import Cat, Const, Module, Mux, ResetInserter, Signal, Value
from amaranth.lib import memory, stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.board.protocol import ANSWER_COUNTS
from nearfab.shell.answer.structure import Structure
from nearfab.shell.answer.table import LINE_END, AnswerSpec


class Answer(wiring.Component):
    """`valid` falls at a frame's first logit, and rises a cycle after `label` and `sure` change.
    Both `valid` and `sure` fall unless it is `running` and `seeing`, so that no answer goes stale.

    `pixel` is the middle channel of what enters the core, and `abandoned` takes back those so far.
    Logits are offered only while `running`, and only once the frame has proved whole. A frame is
    not judged while `entering`. If the table is loaded, it comes on `table`, before `running`.
    """

    def __init__(self, spec: AnswerSpec) -> None:
        self._spec = spec
        super().__init__(
            {
                "running": In(1),
                "seeing": In(1),
                "table": In(stream.Signature(8, always_ready=True)),
                "pixel": In(stream.Signature(8, always_ready=True)),
                "entering": In(1),
                "abandoned": In(1),
                "logits": In(stream.Signature(spec.logit_bits)),
                "last_logit": In(1),
                "answered": Out(1),
                "label": Out(spec.class_bits),
                "sure": Out(1),
                "valid": Out(1),
                "count": Out(range(ANSWER_COUNTS)),
                "text": Out(stream.Signature(8)),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        spec, bits = self._spec, self._spec.word_bits
        # It counts the bits of a pass, and goes on from the thresholds into the text.
        at, rewind, advance = Signal(range(len(spec.table))), Signal(), Signal()
        with m.If(rewind):
            m.d.sync += at.eq(0)
        with m.Elif(advance):
            m.d.sync += at.eq(at + 1)
        place = at[: (bits - 1).bit_length()]
        entry, pass_ends = self._table(m, at), Signal()
        m.d.sync += pass_ends.eq(place == bits - 2)

        forget = Signal(init=1)
        m.d.sync += forget.eq(self.answered | self.abandoned | ~self.running)
        m.submodules.structure = structure = ResetInserter(forget)(Structure(spec.pixels))
        m.d.sync += structure.i.valid.eq(self.pixel.valid)
        m.d.sync += structure.i.payload.eq(self.pixel.payload)

        def serial(word: Value) -> Signal:
            """In offset binary, and a cycle late like the table."""
            extended, bit = Cat(word, word[-1].replicate(bits))[:bits], Signal()
            m.d.sync += bit.eq(Cat(extended[:-1], ~extended[-1]).bit_select(place, 1))
            return bit

        # Each of these is high while the bits of its pass come out of `serial`.
        comparing, replacing, judging = Signal(), Signal(), Signal()
        m.d.sync += Cat(comparing, replacing, judging).eq(0)
        new_frame, new_pass = Signal(), Signal()

        def exceeds(left: Value, right: Value, when: Value) -> Signal:
            """The last bit in which two words differ says which is the larger."""
            result = Signal()
            with m.If(new_pass):
                m.d.sync += result.eq(0)
            with m.Elif(when & (left != right)):
                m.d.sync += result.eq(left)
            return result

        logit = serial(self.logits.payload)
        best, second = Signal(bits, reset_less=True), Signal(bits, reset_less=True)
        leads, follows = exceeds(logit, best[0], comparing), exceeds(logit, second[0], comparing)
        to_best = Mux(replacing & leads, logit, best[0])
        to_second = Mux(replacing & follows, Mux(leads, best[0], logit), second[0])
        with m.If(new_frame):
            m.d.sync += Cat(best, second).eq(0)
        with m.Elif(comparing | replacing | judging):
            m.d.sync += [best.eq(Cat(best[1:], to_best)), second.eq(Cat(second[1:], to_second))]

        borrow, found = exceeds(second[0], best[0], judging), serial(structure.total)
        doubts = Cat(
            exceeds(entry[0], best[0] ^ second[0] ^ borrow, judging),
            exceeds(entry[1], best[0], judging),
            exceeds(entry[2], found, judging),
            exceeds(found, entry[3], judging),
            ~exceeds(found ^ entry[4], Const(0), judging),
        )

        # It numbers the logits, and then the lines. The line before the first class is "not sure".
        index = Signal(spec.class_bits, reset_less=True)
        leader, recount, count_up = Signal.like(index), Signal(), Signal()
        with m.If(recount):
            m.d.sync += index.eq(-1)
        with m.Elif(count_up):
            m.d.sync += index.eq(index + 1)

        # The host may take the core and give it back within one pass.
        interrupted, named, wanted, line_ends = Signal(), Signal(), Signal(), Signal()
        m.d.sync += [
            interrupted.eq(~self.running | interrupted & ~new_frame),
            wanted.eq(~named | (index == self.label)),
            line_ends.eq(entry == LINE_END[-1]),
            self.logits.ready.eq(0),
            self.answered.eq(0),
        ]
        m.d.comb += self.text.payload.eq(entry)
        with m.If(self.answered):
            m.d.sync += self.valid.eq(1)

        with m.FSM():
            with m.State("loading"):
                m.d.comb += advance.eq(self.table.valid)
                with m.If(self.running):
                    m.next = "starting"
            with m.State("starting"):
                m.d.comb += [new_frame.eq(1), recount.eq(1), rewind.eq(1)]
                m.d.sync += leader.eq(0)
                m.next = "waiting"
            with m.State("waiting"):
                m.d.comb += new_pass.eq(1)
                with m.If(interrupted):
                    m.next = "starting"
                with m.Elif(self.logits.valid):
                    m.d.comb += count_up.eq(1)
                    m.d.sync += self.valid.eq(0)
                    m.next = "comparing"
            with m.State("comparing"):
                m.d.comb += [advance.eq(1), rewind.eq(pass_ends)]
                m.d.sync += comparing.eq(1)
                with m.If(pass_ends):
                    m.next = "replacing"
            with m.State("replacing"):
                m.d.comb += [advance.eq(1), rewind.eq(pass_ends)]
                m.d.sync += [replacing.eq(1), self.logits.ready.eq(pass_ends & ~interrupted)]
                with m.If(pass_ends):
                    m.next = "taking"
            with m.State("taking"):
                with m.If(leads):
                    m.d.sync += leader.eq(index)
                with m.If(self.last_logit):
                    m.next = "draining"
                with m.Else():
                    m.next = "waiting"
            # A core may answer before it has taken its last pixels.
            with m.State("draining"):
                m.d.comb += [advance.eq(1), rewind.eq(self.entering | pass_ends)]
                with m.If(interrupted):
                    m.next = "starting"
                with m.Elif(pass_ends):
                    m.next = "judging"
            with m.State("judging"):
                m.d.comb += [advance.eq(1), recount.eq(1)]
                m.d.sync += judging.eq(1)
                with m.If(pass_ends):
                    m.next = "settling"
            with m.State("settling"):
                m.next = "publishing"
            with m.State("publishing"):
                with m.If(interrupted):
                    m.next = "starting"
                with m.Else():
                    m.d.sync += self.label.eq(leader)
                    m.d.sync += [each.eq(~doubts.any()) for each in (self.sure, named)]
                    m.d.sync += [self.answered.eq(1), self.count.eq(self.count + 1)]
                    m.next = "fetching"
            with m.State("fetching"):
                m.next = "reading"
            with m.State("reading"):
                m.next = "printing"
            with m.State("printing"):
                m.d.comb += self.text.valid.eq(wanted)
                with m.If(self.text.ready | ~wanted):
                    m.d.comb += [advance.eq(1), count_up.eq(line_ends)]
                    with m.If(line_ends & wanted):
                        m.next = "starting"
                    with m.Else():
                        m.next = "fetching"
        with m.If(~(self.running & self.seeing)):
            m.d.sync += [self.valid.eq(0), self.sure.eq(0)]
        return m

    def _table(self, m: Module, address: Value) -> Value:
        spec = self._spec
        m.submodules.table = table = memory.Memory(
            shape=8,
            depth=len(spec.table),
            init=b"" if spec.loads_table else spec.table,
            attrs={"ram_style": "block"},
        )
        read = table.read_port()
        m.d.comb += read.addr.eq(address)
        if spec.loads_table:
            write = table.write_port()
            m.d.comb += [
                write.addr.eq(address),
                write.data.eq(self.table.payload),
                write.en.eq(self.table.valid),
                read.en.eq(~self.table.valid),
            ]
        return read.data
