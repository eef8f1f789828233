"""Reading the limits of two clocks from nextpnr's log."""

import math

import pytest

from nearfab.board.protocol import spi_hz
from nearfab.core.board import load_board
from nearfab.toolchain.families import family_of
from nearfab.toolchain.routing import mhz_for_spi, reported_mhz

LOG = """Routing complete
Info: Max frequency for clock 'spi_sck$SB_IO_IN_$glb_clk': {sck} MHz (PASS at 48.00 MHz)
Info: Max frequency for clock                       'clk': 59.00 MHz (PASS at 48.00 MHz)
Info: Max delay posedge clk                       -> <async>                          : 30.22 ns
Info: Max delay {edge}edge spi_sck$SB_IO_IN_$glb_clk -> <async>                          : {ns} ns
"""


@pytest.mark.parametrize(
    ("sck", "edge", "ns", "sck_mhz"),
    [(21, "pos", 4, 21), (62, "pos", 9, 40), (62, "neg", 9, 20), (62, "pos", 3, math.inf)],
)
def test_sck_limits_the_clock_only_by_its_own_ratio(sck, edge, ns, sck_mhz):
    log = LOG.format(sck=sck, edge=edge, ns=ns)
    assert reported_mhz(log) == 59
    limit = mhz_for_spi(log, family_of(load_board("icebreaker")))
    assert spi_hz(limit) == min(sck_mhz, 50) * 1e6
