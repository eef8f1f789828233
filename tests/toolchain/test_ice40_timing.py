import re
from statistics import median

import pytest

from nearfab.core.board import load_board
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.bitstream import build_bitstream
from nearfab.toolchain.families import ice40_timing
from nearfab.toolchain.routing import reported_mhz
from tests.hardware.icetime import CHIP_DATABASE, icetime_arrivals, icetime_mhz, write_slow_core


@pytest.mark.needs("icetime", CHIP_DATABASE)
def test_the_clock_has_the_margin_that_icetime_needs_and_hardly_more(tmp_path, monkeypatch):
    def also_kept(routed, real=ice40_timing.max_mhz):
        ours.update(ice40_timing.Graph(routed).arrivals())
        return real(routed)

    ours = {}
    monkeypatch.setattr(ice40_timing, "max_mhz", also_kept)
    rtl, settings = write_slow_core(tmp_path), DeviceSettings(router_tries=1)
    built = build_bitstream(rtl, load_board("icebreaker"), tmp_path, settings)
    theirs = icetime_mhz(built.path)
    assert theirs < 0.95 * min(reported_mhz((tmp_path / "route-1.log").read_text()), 52)
    assert 0.97 * theirs < built.fmax_mhz <= theirs
    assert built.fmax_mhz - 0.75 < built.clock_mhz <= built.fmax_mhz

    # Any other path may be the longest in another design.
    inputs = {wire for wire in ours if re.search(r":(in_\d|cen|s_r)$", wire.name)}
    margins = [ours[wire] - ps for wire, ps in icetime_arrivals(built.path, inputs).items()]
    assert len(margins) > 1000 and min(margins) >= 0 and median(margins) < 10
