import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfab.accelerator.planner import find_plan
from nearfab.accelerator.sketch import sketch
from nearfab.core.board import load_board
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.integer import signed_digits
from nearfab.core.recipe import load_recipe
from nearfab.core.settings.firmware import FirmwareSettings
from tests.strategies import random_network, seeds

SMALL, LARGE = (load_board(name).chip for name in ("icebreaker", "ulx3s-85f"))


@pytest.fixture(scope="module")
def yardstick():
    return sketch(load_recipe("yardstick").network((28, 28, 1), 10))


@given(seeds)
def test_a_found_plan_stays_within_the_chip(seed):
    plan = find_plan(random_network(seed), LARGE)
    assert plan.luts + LARGE.reserved_luts <= LARGE.luts
    assert plan.dsps <= LARGE.dsps
    assert plan.brams + LARGE.reserved_brams <= LARGE.brams
    assert plan.interval_cycles >= max(layer.cycles for layer in plan.layers)


def test_outputs_that_the_pools_drop_are_not_computed(yardstick):
    plan = find_plan(yardstick, LARGE)
    assert [layer.macs for layer in plan.layers] == [24 * 24 * 72, 0, 10 * 10 * 1152, 0, 4000]
    assert plan.interval_cycles == 28 * 28


@pytest.mark.parametrize("cap", [3, 10, 40, 80, 148])
def test_a_cap_on_multipliers_is_kept(yardstick, cap):
    plan = find_plan(yardstick, LARGE, FirmwareSettings(max_multipliers=cap))
    assert cap / 2 < plan.multipliers <= cap


def test_a_cap_below_one_multiplier_a_layer_is_named(yardstick):
    with pytest.raises(BadInput, match=r"at least 3 multipliers: raise firmware\.max_multipliers"):
        find_plan(yardstick, LARGE, FirmwareSettings(max_multipliers=2))


def test_a_rate_gets_a_smaller_design_that_reaches_it(yardstick):
    modest = find_plan(yardstick, SMALL, FirmwareSettings(frames_per_second=1000))
    assert modest.frames_per_second >= 1000
    assert modest.luts < find_plan(yardstick, SMALL).luts / 2


def test_a_rate_out_of_reach_names_the_nearest(yardstick):
    nearest = f"{find_plan(yardstick, SMALL).frames_per_second:,.0f}"
    with pytest.raises(DoesNotFit, match=f"reaches about {nearest} frames/s, not 1,000,000"):
        find_plan(yardstick, SMALL, FirmwareSettings(frames_per_second=1e6))


def test_too_many_weights_are_named_as_the_cause():
    lenet = sketch(load_recipe("lenet5").network((28, 28, 1), 10))
    with pytest.raises(DoesNotFit, match="weights take 61,470 bytes"):
        find_plan(lenet, SMALL, FirmwareSettings(style="streaming"))


def test_a_saved_plan_builds_the_same_design(yardstick, tmp_path):
    found = find_plan(yardstick, SMALL)
    found.save(tmp_path / "plan.toml")
    loaded = find_plan(yardstick, SMALL, FirmwareSettings(plan=tmp_path / "plan.toml"))
    assert loaded.layers == found.layers


PLAN = """format = 1
[layers]
conv1 = { lanes = 1, outputs = 2 }
pool1 = { lanes = 1 }
conv2 = { lanes = 2, outputs = 4 }
pool2 = { lanes = 1 }
dense1 = { lanes = 1 }
"""


def test_a_plan_written_by_hand_is_obeyed(yardstick, tmp_path):
    (tmp_path / "plan.toml").write_text(PLAN)
    plan = find_plan(yardstick, SMALL, FirmwareSettings(plan=tmp_path / "plan.toml"))
    assert plan.interval_cycles == 24 * 24 * 72 // 2


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("lanes = 2", "lanes = 3", r"'conv2'.*lanes can be \[1, 2, 4, 8\]"),
        ("lanes = 2", "lane = 2", "did you mean 'lanes'"),
        ("pool2 = { lanes = 1 }", "pool2 = { lanes = 2 }", "'dense1'.*multiple of 2"),
        ("pool2", "pool3", "exactly these layers"),
        ("lanes = 2, outputs = 4", "lanes = 8, outputs = 8", "needs .* LUTs"),
        ("format = 1", "format = 2", "format 2 needs a newer nearfab"),
    ],
)
def test_a_wrong_plan_is_refused_with_the_reason(yardstick, tmp_path, right, wrong, message):
    (tmp_path / "plan.toml").write_text(PLAN.replace(right, wrong))
    with pytest.raises(BadInput, match=message):
        find_plan(yardstick, SMALL, FirmwareSettings(plan=tmp_path / "plan.toml"))


@given(st.integers(-(2**40), 2**40), st.sampled_from([2, 4]))
def test_signed_digits_add_up_to_their_number(number, width):
    digits = signed_digits(number, width)
    assert sum(digit << place for digit, place in digits) == number
    assert all(digit % 2 and abs(digit) < 1 << width - 1 for digit, _ in digits)
