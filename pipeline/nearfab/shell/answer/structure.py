"""`core.certainty.structure`, on pixels as they pass."""

from amaranth import Module, Mux, Signal, Value, signed
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out
from amaranth.utils import bits_for

from nearfab.core.certainty import FAR_PIXELS, FAR_WEIGHT, NEAR_WEIGHT, most_structure


class Structure(wiring.Component):
    """`total` has a pixel four cycles after it came. Reset it between frames."""

    def __init__(self, pixels: int) -> None:
        super().__init__(
            {
                "i": In(stream.Signature(8, always_ready=True)),
                "total": Out(signed(bits_for(-most_structure(pixels)))),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # Earlier pixels are kept inverted, ready to be subtracted. They start as white, from which
        # nothing rises.
        earlier = [Signal(8, name=f"earlier_{age}") for age in range(FAR_PIXELS)]
        with m.If(self.i.valid):
            m.d.sync += earlier[0].eq(~self.i.payload)
            m.d.sync += [old.eq(new) for old, new in zip(earlier[1:], earlier, strict=False)]

        def rise(inverted: Signal) -> Value:
            difference, risen = Signal(9), Signal(8)
            m.d.comb += difference.eq(self.i.payload + inverted + 1)
            m.d.sync += risen.eq(Mux(difference[8] & self.i.valid, difference[:8], 0))
            return risen

        far, near = rise(earlier[-1]), rise(earlier[0])
        # With weights of 3 and 4, this is 4 * (far - near) - far.
        assert (FAR_WEIGHT, NEAR_WEIGHT) == (3, 4)
        term = Signal(signed(11))
        m.d.sync += term.eq((far - near).shift_left(2) - far)
        m.d.sync += self.total.eq(self.total + term)
        return m
