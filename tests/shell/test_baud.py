import re

import pytest

from nearfab.core.board import board_names, load_board
from nearfab.core.errors import BadInput
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell import baud as rates
from nearfab.toolchain import tools
from nearfab.toolchain.families import family_of
from nearfab.toolchain.families.ice40 import Ice40

WIRED = [name for name in board_names() if not load_board(name).hls_only]


def timings(name, **settings):
    return rates.timings(family_of(load_board(name)), DeviceSettings(**settings))


@pytest.mark.parametrize("baud", [None, 115200])
@pytest.mark.parametrize("name", WIRED)
def test_every_clock_makes_its_baud_rate_within_half_a_percent(name, baud):
    for timing in timings(name, baud=baud):
        made = timing.pll.mhz * 1e6 * timing.step / 2**timing.step_bits
        assert made == pytest.approx(timing.baud, rel=0.005)
        assert timing.pll.mhz * 1e6 >= 4 * timing.baud
        assert timing.pll.mhz <= load_board(name).part.max_clock_mhz


@pytest.mark.parametrize(
    ("fmax", "mhz", "baud"),
    [(70, 49.5, 12e6), (48.1, 48, 12e6), (47.9, 47.25, 6e6), (25, 24.75, 6e6)],
)
def test_the_fastest_clock_under_fmax_is_chosen(fmax, mhz, baud):
    timing = rates.fastest(timings("icebreaker"), fmax)
    assert (timing.pll.mhz, timing.baud) == (mhz, baud)


@pytest.mark.parametrize("mhz", [16.875, 31.5, 49.5])
def test_ice40_dividers_agree_with_icepll(tmp_path, mhz):
    icepll = tools.Tool("icepll", Ice40.packer.package)
    said = icepll.run(["-i", "12", "-o", str(mhz)], tmp_path)
    theirs = {name: int(n) for name, n in re.findall(r"(DIV.|FILTER_RANGE): +(\d+)", said)}
    assert rates.fastest(timings("icebreaker"), mhz).pll.dividers == theirs


def test_an_impossible_baud_rate_is_refused():
    with pytest.raises(BadInput, match=r"Lower device\.baud"):
        timings("icebreaker", baud=12_000_000, max_clock_mhz=40)
