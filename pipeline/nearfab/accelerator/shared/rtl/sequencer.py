"""Takes each pass's descriptor, and walks its rows and positions, one row in every cycle."""

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import delay, delay_valid, register
from nearfab.accelerator.parts.counting import Loop
from nearfab.accelerator.shared.rtl.countdown import countdown
from nearfab.accelerator.shared.spec import SLOTS, EngineSpec, Mode


class Sequencer(wiring.Component):
    """Nothing after it can stall: it starts a row only if all that the row needs will be free.

    `base` is the position's distance from the first, for the row whose tap is then being read out.
    """

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        super().__init__(
            {
                "loaded_slot": In(range(SLOTS)),
                "slot": Out(range(SLOTS)),
                "oldest_row": Out(range(spec.cache_rows)),
                "reads_table": Out(1),
                "table_index": Out(range(spec.slot_words)),
                "table_word": In(spec.table_bits),
                "descriptor": Out(spec.descriptor),
                "start": Out(1),
                "pause": In(1),
                "busy": In(1),
                "step": Out(1),
                "row": Out(range(spec.cache_rows)),
                "ends_position": Out(1),
                "ends_line": Out(1),
                "base": Out(spec.address_bits),
            }
        )

    def elaborate(self, platform: None) -> Module:
        m = Module()
        spec, descriptor, step = self._spec, self.descriptor, self.step
        running, begins, waiting = Signal(), Signal(), Signal()
        last_row = countdown(m, descriptor.rows, self.start, step)[-1]
        last_column = countdown(m, descriptor.columns, self.start, step & last_row)[-1]
        last_line = countdown(m, descriptor.lines, self.start, step & last_row & last_column)[-1]
        last = last_row & last_column & last_line
        keeps_running = begins | running & ~(step & last)
        m.d.comb += [self.ends_position.eq(last_row), self.ends_line.eq(last_column)]
        m.d.sync += [running.eq(keeps_running), step.eq(keeps_running & ~self.pause)]

        with m.If(step):
            m.d.sync += self.row.eq(Mux(last_row & ~last, self.oldest_row, self.row + 1))
        with m.If(~running):
            m.d.sync += self.oldest_row.eq(self.row)

        lag = spec.tap_ram.latency
        line_ended = delay(m, last_column, lag - 1)
        jump = register(m, Mux(line_ended, descriptor.read_line_jump, descriptor.read_column_jump))
        moves = delay_valid(m, step & last_row, lag)
        base = Signal.like(self.base, reset_less=True)
        m.d.comb += self.base.eq(base)
        with m.If(self.start):
            m.d.sync += base.eq(0)
        with m.Elif(moves):
            m.d.sync += base.eq(base + jump)

        word = Loop(m, spec.descriptor_words, self.reads_table)
        m.d.comb += self.table_index.eq(word.count + spec.finish_steps)
        held = Signal(spec.descriptor.size, reset_less=True)
        m.d.comb += descriptor.eq(held)
        with m.If(delay_valid(m, self.reads_table, spec.table_latency)):
            m.d.sync += held.eq(Cat(held, self.table_word)[spec.table_bits :])
        m.d.comb += [
            self.start.eq(delay_valid(m, word.wraps, spec.table_latency + 1)),
            begins.eq(self.start & (descriptor.mode != Mode.RECEIVE)),
        ]

        # `quiet` learns of new work a few cycles late, so it is not believed at first.
        settling = Signal(3)
        quiet = register(m, ~(running | self.busy))
        m.d.sync += [waiting.eq(self.slot != self.loaded_slot)]
        m.d.sync += settling.eq(Cat(self.start, settling))
        with m.FSM():
            with m.State("idle"), m.If(waiting):
                m.d.sync += self.reads_table.eq(1)
                m.next = "reading"
            with m.State("reading"):
                with m.If(word.last):
                    m.d.sync += self.reads_table.eq(0)
                with m.If(settling[-1]):
                    m.next = "working"
            with m.State("working"), m.If(quiet):
                m.d.sync += self.slot.eq(self.slot + 1)
                m.next = "done"
            with m.State("done"):
                m.next = "idle"
        return m
