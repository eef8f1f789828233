import re
from statistics import median

import pytest

from nearfab.core.board import load_board
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.bitstream import build_bitstream
from nearfab.sim.connect import open_device
from nearfab.toolchain.families import ice40_inputs
from nearfab.toolchain.families.ice40_timing import Graph
from nearfab.toolchain.families.ice40_wires import Routes
from nearfab.toolchain.routing import reported_mhz
from tests.hardware.fake_core import PLAIN
from tests.hardware.icetime import CHIP_DATABASE, icetime_arrivals, icetime_mhz, write_slow_core


@pytest.mark.needs("icetime", "icebox_vlog", CHIP_DATABASE)
def test_the_clock_has_the_margin_that_icetime_needs_and_hardly_more(tmp_path, monkeypatch):
    def also_timed(routed, enough_mhz, real=ice40_inputs.speed_up):
        graphs.append(Graph(Routes(routed)))
        mhz = real(routed, enough_mhz)
        graphs.append(Graph(Routes(routed)))
        return mhz

    graphs, board = [], load_board("icebreaker")
    monkeypatch.setattr(ice40_inputs, "speed_up", also_timed)
    # Every LUT that can gain gets new inputs, so that a wrong move would show in the answers.
    monkeypatch.setattr(ice40_inputs, "NEAR_CRITICAL", 1)
    # With this many LUTs on the longest path, any placement leaves one of them a quicker input.
    rtl = write_slow_core(tmp_path, addend="mixed ^ mixed >> 1 & mixed << 2 ^ mixed << 5")
    built = build_bitstream(rtl, board, tmp_path, DeviceSettings(router_tries=1))
    theirs = icetime_mhz(built.path)
    assert theirs < min(reported_mhz((tmp_path / "route-1.log").read_text()), 50)
    assert 0.97 * theirs < built.fmax_mhz <= theirs
    assert built.fmax_mhz - 0.75 < built.clock_mhz <= built.fmax_mhz

    # Any other path may be the longest in another design.
    before, after = graphs
    inputs = {wire for wire in after.arrivals if re.search(r":(in_\d|cen|s_r)$", wire.name)}
    found = icetime_arrivals(built.path, inputs)
    margins = [after.arrivals[wire] - time for wire, time in found.items()]
    assert len(margins) > 1000 and min(margins) >= 0 and median(margins) < 10

    assert after.longest_path < before.longest_path and len(inputs - set(before.arrivals)) > 50
    images = PLAIN.images(3)
    logits = open_device(tmp_path, board, level="bitstream").logits(images)
    assert (logits == PLAIN.logits(images)).all()
