import pytest

from nearfab.core.board import load_board
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.bitstream import build_bitstream
from nearfab.toolchain.routing import reported_mhz
from tests.hardware.icetime import CHIP_DATABASE, icetime_mhz, write_slow_core


@pytest.mark.needs("icetime", CHIP_DATABASE)
def test_the_clock_has_the_margin_that_icetime_needs_and_hardly_more(tmp_path):
    rtl, settings = write_slow_core(tmp_path), DeviceSettings(router_tries=1)
    built = build_bitstream(rtl, load_board("icebreaker"), tmp_path, settings)
    theirs = icetime_mhz(built.path)
    assert theirs < 0.95 * min(reported_mhz((tmp_path / "route-1.log").read_text()), 52)
    assert 0.97 * theirs < built.fmax_mhz <= theirs
    assert built.fmax_mhz - 0.75 < built.clock_mhz <= built.fmax_mhz
