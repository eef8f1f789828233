"""Crops and scales a frame as it arrives, and checks its length. See core/camera.py."""

from amaranth import Cat, Module, Mux, Signal, Value
from amaranth.lib import data, memory, stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.accelerator.parts.arithmetic import delay_valid
from nearfab.core.camera import Axis, View
from nearfab.shell.camera.receiver import Receiver

_ENTRY = data.StructLayout({"weight": 2, "ends_bin": 1, "beyond": 1})
_POSITIONS = 512


def _table(axis: Axis) -> list[dict[str, int]]:
    ends = set(axis.ends.tolist())
    entries = [
        {"weight": weight, "ends_bin": int(at + 1 in ends)}
        for at, weight in enumerate(axis.weights.tolist())
    ]
    return entries + [{"beyond": 1}] * (_POSITIONS - axis.length)


class Scaler(wiring.Component):
    """The geometry is a table with an entry for each of the sensor's columns and rows, and a RAM
    holds the sums of one row of bins.

    `begins` comes before a frame's first output, and `ends` after its last. `right_length` then
    says whether it had all its lines, and each line all its pixels, and no more.
    """

    def __init__(self, view: View, receiver: Receiver) -> None:
        self._view, self._receiver = view, receiver
        super().__init__(
            {
                "field": In(6),
                "o": Out(stream.Signature(8, always_ready=True)),
                "begins": Out(1),
                "ends": Out(1),
                "right_length": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        row, column = self._follow(m)
        self._accumulate(m, row, column)
        return m

    def _follow(self, m: Module) -> tuple[data.View, data.View]:
        """The table's entries for the pixel that is arriving."""
        i, (rows, columns) = self._receiver, self._view.axes
        m.submodules.table = table = memory.Memory(
            shape=_ENTRY,
            depth=2 * _POSITIONS,
            init=_table(columns) + _table(rows),
            attrs={"rom_style": "block"},
        )
        port, row, fetch = table.read_port(), Signal(_ENTRY), Signal(2)
        x, y = Signal(range(_POSITIONS)), Signal(range(rows.length + 1))
        m.d.sync += fetch.eq(Cat(i.ends_line | i.ends_frame, fetch))
        m.d.comb += port.addr.eq(Cat(Mux(fetch[0], y, x), fetch[0]))
        with m.If(fetch[1]):
            m.d.sync += row.eq(port.data)
        with m.If(i.ends_line | i.ends_frame):
            m.d.sync += x.eq(0)
        with m.Elif(i.ends_pixel):
            m.d.sync += x.eq(x + 1)
        with m.If(i.ends_frame):
            m.d.sync += y.eq(0)
        with m.Elif(i.ends_line):
            m.d.sync += y.eq(y + 1)

        column, begun, wrong, misfit = port.data, Signal(), Signal(), Signal()
        short = i.ends_line & (~column.beyond | i.mid_pixel | row.beyond)
        m.d.sync += [
            misfit.eq(short | i.ends_pixel & column.beyond),
            wrong.eq(~i.ends_frame & (wrong | misfit | i.too_fast)),
            begun.eq(~i.ends_frame & (begun | i.valid)),
            self.begins.eq(i.valid & ~begun),
            self.ends.eq(i.ends_frame & begun),
            self.right_length.eq(row.beyond & ~wrong),
        ]
        return row, column

    def _accumulate(self, m: Module, row: data.View, column: data.View) -> None:
        """Three stages: read a sum, weigh the sample, add. Each sum is written back in a fourth."""
        i, view = self._receiver, self._view
        shift = sum(axis.shift for axis in view.axes)
        restart = i.ends_line | i.ends_frame

        first_row, first_column = Signal(init=1), Signal(init=1)
        scaled_row, wanted = Signal(3), Signal()
        with m.If(i.ends_frame):
            m.d.sync += [first_row.eq(1), scaled_row.eq(0)]
        with m.Elif(i.ends_line):
            m.d.sync += [first_row.eq(row.ends_bin), scaled_row.eq(scaled_row + row.ends_bin)]
        m.d.sync += wanted.eq(row.ends_bin & ((scaled_row ^ self.field[:3]) & self.field[3:] == 0))
        used = column.weight.any() | column.ends_bin
        with m.If(restart):
            m.d.sync += first_column.eq(1)
        with m.Elif(i.ends_pixel & used):
            m.d.sync += first_column.eq(column.ends_bin)

        ends_bin = i.ends_pixel & column.ends_bin
        bins = view.shape[1]
        m.submodules.sums = sums = memory.Memory(
            shape=8 + shift,
            depth=bins << len(i.channel),
            init=[],
            attrs={"ram_style": "block", "no_rw_check": 1},
        )
        reader, writer = sums.read_port(), sums.write_port()

        def address(steps: Value, channel: Value) -> Value:
            at = Signal(range(bins))
            with m.If(restart):
                m.d.sync += at.eq(0)
            with m.Elif(steps):
                m.d.sync += at.eq(at + 1)
            return Cat(channel, at)

        def late(value: Value) -> Value:
            return Cat(delay_valid(m, bit, 3) for bit in value)

        m.d.comb += [
            reader.addr.eq(address(ends_bin, i.channel)),
            writer.addr.eq(address(late(ends_bin), late(i.channel))),
            writer.en.eq(late(i.valid & used)),
            self.o.valid.eq(late(i.valid & column.ends_bin & wanted)),
        ]
        fresh, gain = Signal(), Signal(3)
        a, b = row.weight, column.weight
        term, before, total = (Signal(bits, reset_less=True) for bits in (10, 8 + shift, 8 + shift))
        shifted = (Mux(gain[by], i.sample << by, 0) for by in range(3))
        m.d.sync += [
            fresh.eq(first_row & first_column),
            gain.eq(Cat(a[0] & b[0], a[0] & b[1] | a[1] & b[0], a[1] & b[1])),
            term.eq(next(shifted) | next(shifted) | next(shifted)),
            before.eq(Mux(fresh, 1 << shift >> 1, reader.data)),
            total.eq(before + term),
        ]
        m.d.comb += [writer.data.eq(total), self.o.payload.eq(total[shift:])]
