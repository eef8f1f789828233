"""Takes requests apart, and passes pixels to the core as they arrive."""

import math

from amaranth import Cat, Module, Signal, Value
from amaranth.lib import stream, wiring
from amaranth.lib.wiring import In, Out

from nearfab.board import protocol
from nearfab.core.ports import CorePorts
from nearfab.shell.link import wire


class Requests(wiring.Component):
    """Pulses `accepted` after each whole and valid request, and then holds its `header`.

    Anything else makes it offer one `fault`, and discard all further input until it is reset.
    """

    def __init__(self, ports: CorePorts, has_camera: bool) -> None:
        self._ports, self._has_camera = ports, has_camera
        super().__init__(
            {
                "i": In(stream.Signature(8)),
                "pixels": Out(stream.Signature(8 * ports.shape[2] * ports.sample_bytes)),
                "header": Out(wire.HEADER),
                "accepted": Out(1),
                "fault": Out(stream.Signature(0)),
                "wants_images": In(1),
                "in_sequence": In(1),
                "paused": In(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        # Each byte gets one cycle to be classified and one to be used, to keep paths short.
        got_byte, got_end, escaped = Signal(), Signal(), Signal()
        take = self.i.valid & ~self.i.ready & ~self.pixels.valid & ~self.paused
        m.d.sync += [
            self.i.ready.eq(take),
            got_byte.eq(take & ~wire.is_reserved(self.i.payload)),
            got_end.eq(take & (self.i.payload == protocol.END)),
        ]
        with m.If(self.i.ready):
            m.d.sync += escaped.eq(~got_byte & ~got_end)
        byte = Signal(8)
        m.d.comb += byte.eq(wire.flipped_if(escaped, self.i.payload))

        is_control: Value = self.header.control
        if self._has_camera:  # CAPTURE has only the lower bit of its kind set.
            is_control |= self.header.burst

        crc, valid = wire.crc_register(), Signal()
        with m.If(got_end):
            m.d.sync += crc.eq(crc.init)
        with m.Elif(got_byte):
            m.d.sync += crc.eq(wire.crc_after(crc, byte))
        m.d.sync += valid.eq((crc == 0) & (is_control | self.in_sequence))

        pixel_bytes = len(self.pixels.payload) // 8
        image_bytes = math.prod(self._ports.shape[:2]) * pixel_bytes
        count, last = Signal(range(image_bytes)), Signal()
        lane = Signal(range(pixel_bytes))
        # Counting up from zero, this is the first value that has all of these bits.
        m.d.sync += last.eq(count & image_bytes - 1 == image_bytes - 1)

        m.d.sync += self.accepted.eq(0)
        with m.If(self.pixels.ready):
            m.d.sync += self.pixels.valid.eq(0)
        with m.If(self.fault.ready):
            m.d.sync += self.fault.valid.eq(0)

        def expect_byte(then: str) -> None:
            with m.If(got_byte):
                m.next = then
            with m.Elif(got_end):
                m.next = "fault"

        with m.FSM():
            with m.State("header"):
                m.d.sync += count.eq(0)
                with m.If(got_byte):
                    m.d.sync += self.header.eq(byte)
                expect_byte("dispatch")
            with m.State("dispatch"):
                with m.If(is_control == self.wants_images):
                    m.next = "fault"
                with m.Elif(is_control):
                    m.next = "crc high"
                with m.Else():
                    m.next = "pixels"
            with m.State("pixels"):
                with m.If(got_byte):
                    whole = lane == pixel_bytes - 1
                    m.d.sync += [
                        self.pixels.payload.eq(Cat(self.pixels.payload[8:], byte)),
                        self.pixels.valid.eq(whole),
                        lane.eq(lane + 1),
                        count.eq(count + 1),
                    ]
                    with m.If(whole):
                        m.d.sync += lane.eq(0)
                    with m.If(last):
                        m.next = "crc high"
                with m.Elif(got_end):
                    m.next = "fault"
            with m.State("crc high"):
                expect_byte("crc low")
            with m.State("crc low"):
                expect_byte("end")
            with m.State("end"):
                with m.If(got_end & valid):
                    m.d.sync += self.accepted.eq(1)
                    m.next = "header"
                with m.Elif(got_end | got_byte):
                    m.next = "fault"
            with m.State("fault"):
                m.d.sync += self.fault.valid.eq(1)
                m.next = "halted"
            with m.State("halted"):
                pass
        return m
