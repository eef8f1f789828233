"""Takes weights.bin apart as it comes from the flash, and checks it."""

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from nearfab.board.protocol import Weights
from nearfab.shell.store import image

_UNIT_BITS = 8 * image.UNIT_BYTES
_NIBBLES = _UNIT_BITS // 4


class Loader(wiring.Component):
    """Reads the whole file once, and then holds its verdict in `state` and `identity`.

    `word` has a whole word of a part in the one cycle of `resident` or `streamed`, and `unit` its
    latest bytes. If the verdict is good and `laps` is set, it then reads the streamed part again
    and again, from its start whenever `restart` falls. The bytes of the answers' table, if the file
    has one, come on `table`.
    """

    def __init__(self, word_bytes: int, most_bytes: int, laps: bool, table_bytes: int) -> None:
        self._table_units = table_bytes // image.UNIT_BYTES
        self._most_units, self._laps = most_bytes // image.UNIT_BYTES, laps
        super().__init__(
            {
                "i": In(stream.Signature(4, always_ready=True)),
                "rewind": Out(1),
                "restart": In(1),
                "engine": In(_UNIT_BITS),
                "word": Out(8 * word_bytes),
                "resident": Out(1),
                "streamed": Out(1),
                "unit": Out(stream.Signature(_UNIT_BITS, always_ready=True)),
                "table": Out(stream.Signature(8, always_ready=True)),
                "state": Out(Weights),
                "identity": Out(_UNIT_BITS),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        nibble, valid = self.i.payload, self.i.valid
        loading = self.state == Weights.LOADING

        nibbles = Signal(len(self.word), reset_less=True)
        place, last_place = Signal(range(_NIBBLES)), Signal()
        with m.If(self.rewind):
            m.d.sync += [place.eq(0), last_place.eq(0)]
        with m.Elif(valid):
            m.d.sync += [place.eq(place + 1), last_place.eq(place == _NIBBLES - 2)]
        with m.If(valid):
            m.d.sync += nibbles.eq(Cat(nibbles[4:], nibble))
        m.d.comb += self.word.eq(_nibbles_swapped(nibbles))
        m.d.comb += self.unit.payload.eq(self.word[-_UNIT_BITS:])
        unit_ends = valid & last_place

        # The units of a part that are still to come, less one. That is how the file gives it.
        left = Signal(range(-1, self._most_units), reset_less=True)
        got_length, got_unit, counted, in_resident = Signal(), Signal(), Signal(), Signal()
        got_table_unit = Signal()
        m.d.sync += [got_table_unit.eq(0), self.table.valid.eq(0)]
        m.d.comb += self.table.payload.eq(self.word[-8:])
        with m.If(got_length | got_unit | got_table_unit):
            m.d.sync += left.eq(Mux(got_length, self.unit.payload, left - 1))
        m.d.sync += [got_length.eq(0), got_unit.eq(0), counted.eq(got_length | got_unit)]

        units = len(self.word) // _UNIT_BITS
        word_ends = self._ends_word(m, units, got_unit, self.rewind)
        m.d.comb += [
            self.resident.eq(word_ends & in_resident),
            self.streamed.eq(word_ends & ~in_resident),
            self.unit.valid.eq(got_unit & ~in_resident),
        ]

        summing, comparing = Signal(init=1), Signal()
        residue = self._checksum(m, summing, comparing)
        past_magic, wrong = Signal(), Signal()
        expected = Cat(Const(int.from_bytes(image.MAGIC, "little"), _UNIT_BITS), self.engine)
        differs = nibble != _nibbles_swapped(expected).word_select(Cat(place, past_magic), 4)

        any_streamed, lap_ends = Signal(), Signal()
        with m.If(self.unit.valid):
            m.d.sync += any_streamed.eq(1)
        serving = (self.state == Weights.READY) & any_streamed & self._laps
        m.d.sync += self.rewind.eq(~loading & (~serving | self.restart | lap_ends))

        def after_unit(then: str) -> None:
            with m.If(unit_ends):
                m.next = then

        with m.FSM():
            with m.State("magic"):
                with m.If(valid & differs & loading):
                    # The last byte is the version.
                    is_version = place[1:].all()
                    m.d.sync += self.state.eq(Mux(is_version, Weights.FOREIGN, Weights.MISSING))
                after_unit("engine")
                m.d.sync += past_magic.eq(unit_ends)
            # Half of the hash tells engines apart. The identity covers the rest.
            with m.State("engine"):
                with m.If(valid & differs & loading):
                    m.d.sync += self.state.eq(Weights.FOREIGN)
                after_unit("rest of the hash")
            with m.State("rest of the hash"):
                after_unit("size")
            with m.State("size"):
                after_unit("length")
            with m.State("length"):
                m.d.sync += got_length.eq(unit_ends & ~self.rewind)
                with m.If(~self.rewind):
                    after_unit("part")
            # The end of a part shows a few nibbles into the unit that follows it.
            with m.State("part"):
                m.d.sync += got_unit.eq(unit_ends)
                with m.If(self.rewind):
                    m.next = "length"
                with m.Elif(counted & left[-1]):
                    m.d.comb += lap_ends.eq(1)
                    m.d.sync += in_resident.eq(loading & ~in_resident)
                    with m.If(in_resident):
                        m.next = "program"
                    with m.Else():
                        m.next = "length"
            with m.State("program"):
                after_unit("table" if self._table_units else "checksum")
            if self._table_units:
                # `left` counts on down from -1, and the table's size is a power of two.
                with m.State("table"):
                    m.d.sync += [
                        self.table.valid.eq(valid & place[0]),
                        got_table_unit.eq(unit_ends),
                    ]
                    with m.If(left[: exact_log2(self._table_units)] == 0):
                        after_unit("checksum")
            with m.State("checksum"):
                m.d.comb += comparing.eq(1)
                with m.If(valid & residue.any()):
                    m.d.sync += wrong.eq(1)
                with m.If(unit_ends):
                    m.d.sync += summing.eq(0)
                after_unit("verdict")
            with m.State("verdict"):
                m.d.sync += self.state.eq(Mux(wrong, Weights.DAMAGED, Weights.READY))
                m.next = "length"
        return m

    @staticmethod
    def _ends_word(m: Module, units: int, got_unit: Value, clear: Value) -> Value:
        if units == 1:
            return got_unit
        count = Signal(range(units))
        with m.If(clear):
            m.d.sync += count.eq(0)
        with m.Elif(got_unit):
            m.d.sync += count.eq(count + 1)
        return got_unit & count.all()

    def _checksum(self, m: Module, summing: Value, comparing: Value) -> Value:
        """Returns the difference between this nibble and the top one of the CRC.

        A right checksum makes that zero, so it just shifts the CRC out. It also takes its place.
        """
        crc = Signal(_UNIT_BITS, init=image.CRC_START)
        residue = crc[-4:] ^ self.i.payload
        after = Cat(Mux(comparing, self.i.payload, 0), crc[:-4])
        # The polynomial's top four bits are clear, so these four steps do not feed each other.
        for bit in range(4):
            after ^= Mux(residue[bit], image.CRC_POLYNOMIAL << bit, 0)
        with m.If(self.i.valid & summing):
            m.d.sync += crc.eq(after)
        m.d.comb += self.identity.eq(Cat(crc.word_select(at, 8) for at in (3, 2, 1, 0)))
        return residue


def _nibbles_swapped(value: Value) -> Value:
    """The flash sends the high nibble of each byte first."""
    return Cat(value.word_select(at ^ 1, 4) for at in range(len(value) // 4))
