"""An SPI peripheral port, in mode 0 or 3, with the high bit first.

Its shift register runs on SCK, since a clock of twice that rate could not sample it. Whole bytes
cross between the two clocks through holding registers, each announced by a toggle.
"""

from amaranth import Cat, ClockDomain, Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.cdc import FFSynchronizer
from amaranth.lib.wiring import In, Out

from nearfab.board import protocol

PINS = {
    "spi_sck": In(1),
    "spi_cs": In(1, init=1),
    "spi_mosi": In(1),
    "spi_miso": Out(1),
    "spi_miso_oe": Out(1),
}


class SpiPort(wiring.Component):
    """Drops the host's idle bytes, and sends idle bytes of its own while `i` has nothing.

    The bytes form one stream, however the host divides it into transfers: chip select, which is
    active low, only marks a byte's boundary. `o.payload` is there for one cycle only.
    """

    def __init__(self) -> None:
        streams = {"i": In(stream.Signature(8)), "o": Out(stream.Signature(8, always_ready=True))}
        super().__init__(PINS | streams)

    def elaborate(self, platform: object) -> Module:
        m = Module()
        m.domains.rising = rising = ClockDomain(reset_less=True, local=True)
        m.domains.selected = selected = ClockDomain(async_reset=True, local=True)
        m.d.comb += [domain.clk.eq(self.spi_sck) for domain in (rising, selected)]
        m.d.comb += [selected.rst.eq(self.spi_cs), self.spi_miso_oe.eq(~self.spi_cs)]

        bit, last_bit = Signal(3), Signal()
        m.d.selected += [bit.eq(bit + 1), last_bit.eq(bit == 6)]

        # Neither side of a toggle has a reset, since the other could not follow it.
        outgoing, offered = Signal(8, reset_less=True), Signal(reset_less=True)
        incoming, received, taken = Signal(8), Signal(), Signal()
        offered_there, taken_here, received_here = Signal(), Signal(), Signal()
        m.submodules.offered = FFSynchronizer(offered, offered_there, o_domain="rising")
        m.submodules.taken = FFSynchronizer(taken, taken_here)
        m.submodules.received = FFSynchronizer(received, received_here)

        # The next byte is loaded as one ends, and waits there for however long the host pauses.
        shifter = Signal(8, init=protocol.DEVICE_IDLE)
        shifted = Cat(self.spi_mosi, shifter[:-1])
        following = Mux(offered_there != taken, outgoing, protocol.DEVICE_IDLE)
        with m.If(~self.spi_cs):
            m.d.rising += shifter.eq(Mux(last_bit, following, shifted))
        with m.If(last_bit):
            m.d.rising += [incoming.eq(shifted), received.eq(~received), taken.eq(offered_there)]
        # The way in and out through the pads takes more than half a period. So MISO moves on at the
        # edge at which the host samples it, and that same delay is the host's hold time.
        m.d.comb += self.spi_miso.eq(shifter[-1])

        m.d.comb += self.i.ready.eq(offered == taken_here)
        with m.If(self.i.valid & self.i.ready):
            m.d.sync += [outgoing.eq(self.i.payload), offered.eq(~offered)]

        seen = Signal(reset_less=True)
        m.d.sync += seen.eq(received_here)
        m.d.sync += self.o.valid.eq((seen != received_here) & (incoming != protocol.HOST_IDLE))
        m.d.comb += self.o.payload.eq(incoming)
        return m
