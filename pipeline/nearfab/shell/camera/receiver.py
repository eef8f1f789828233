"""Brings a sensor's pixel bus into the design's clock, and unpacks its bytes into samples."""

from amaranth import Cat, Module, Mux, Signal
from amaranth.lib import wiring
from amaranth.lib.wiring import In, Out

from nearfab.core.camera import View


class Receiver(wiring.Component):
    """PCLK is not used as a clock. It is sampled with the other pins, and must be high for more
    than one cycle and low for more than one. The sensor's clock is divided from the design's, so
    there are two or more of each at any rate. Nothing depends on the phase between them.

    `valid` announces a sample of `channel`, which is on `sample` in the next cycle.
    """

    def __init__(self, view: View) -> None:
        self._view = view
        super().__init__(
            {
                "enable": In(1),
                "pclk": In(1),
                "href": In(1),
                "vsync": In(1),
                "data": In(8),
                "valid": Out(1),
                "channel": Out(range(view.channels)),
                "sample": Out(8),
                "ends_pixel": Out(1),
                "mid_pixel": Out(1),
                "too_fast": Out(1),
                "ends_line": Out(1),
                "ends_frame": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        sensor = self._view.sensor
        pclk, first = Signal(3, reset_less=True), Signal(10, reset_less=True)
        byte, href, blank = Signal(8, reset_less=True), Signal(), Signal()
        m.d.sync += [
            pclk.eq(Cat(self.pclk, pclk)),
            first.eq(Cat(self.data, self.href, self.vsync == sensor.vsync_between_frames)),
        ]
        # This keeps what the pins had when PCLK was first found high: the middle of their time.
        with m.If(~pclk[1]):
            m.d.sync += Cat(byte, href, blank).eq(first)
        rose = pclk[1] & ~pclk[2]

        # A frame counts only from its start. Its end is told late, after that of its last line.
        armed, in_line, between = Signal(), Signal(), Signal(3)
        active = href & ~blank & armed
        m.d.sync += [
            armed.eq(self.enable & (armed | rose & blank)),
            self.ends_line.eq(rose & in_line & ~active),
            between[2].eq(between[1]),
            self.ends_frame.eq(between[1] & ~between[2] | ~armed),
        ]
        with m.If(rose | ~armed):
            m.d.sync += [in_line.eq(active), between[:2].eq(Cat(blank, between[0]))]

        arrives, second = rose & active, self.mid_pixel
        # The scaler takes four cycles to add a pixel to a sum, and three to look up the next.
        recent = Signal(3 if sensor.bytes_per_pixel == 1 else 2)
        m.d.sync += [recent.eq(Cat(arrives, recent)), self.too_fast.eq(arrives & recent[1:].any())]
        if sensor.bytes_per_pixel == 2:
            with m.If(self.ends_line | self.ends_frame):
                m.d.sync += second.eq(0)
            with m.Elif(arrives):
                m.d.sync += second.eq(~second)
        if self._view.channels == 1:
            # Of YUV, the first byte of each two.
            m.d.comb += [self.valid.eq(arrives & ~second), self.ends_pixel.eq(self.valid)]
            m.d.sync += self.sample.eq(byte)
            return m

        # RRRRRGGG GGGBBBBB. The second byte stays for a cycle more, which is blue's.
        blue, green_top = self.ends_pixel, Signal(3, reset_less=True)
        m.d.sync += blue.eq(arrives & second)
        with m.If(rose):
            m.d.sync += green_top.eq(byte)
        red, green = Cat(byte[5:], byte[3:]), Cat(green_top[1:], byte[5:], green_top)
        m.d.sync += self.sample.eq(Mux(blue, Cat(byte[2:5], byte[:5]), Mux(second, green, red)))
        m.d.comb += [self.valid.eq(arrives | blue), self.channel.eq(Cat(second, blue))]
        return m
