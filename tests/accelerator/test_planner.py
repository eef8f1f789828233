"""The choice between the two styles."""

import pytest

from nearfab.accelerator.planner import find_plan
from nearfab.accelerator.sketch import sketch
from nearfab.core.board import load_board
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.recipe import load_recipe
from nearfab.core.settings.firmware import FirmwareSettings
from tests.accelerator.shared.engines import sketched

ICEBREAKER = load_board("icebreaker").chip


def recipe(name, bits):
    return sketch(load_recipe(name).network((28, 28, 1), 10), bits, 8)


def plan(network, chip=ICEBREAKER, **goal):
    return find_plan(network, chip, FirmwareSettings(**goal))


def test_auto_takes_the_faster_style_and_says_why():
    small, large = recipe("yardstick", 8), recipe("lenet5", 4)
    chosen, other = plan(small), plan(small, style="shared")
    assert (chosen.style, other.style) == ("streaming", "shared")
    assert chosen.interval_cycles < other.interval_cycles
    assert "shared engine" in chosen.reason and "firmware.style" in other.reason
    assert plan(large).style == "shared"
    assert "The weights take 30,7" in plan(large).reason


def test_the_latency_goal_shortens_one_frame():
    network = recipe("yardstick", 8)
    assert plan(network, goal="latency").latency_cycles < plan(network).latency_cycles


def test_a_modest_rate_or_a_cap_gets_a_smaller_array():
    network = recipe("lenet5", 4)
    assert plan(network).multipliers == 32
    assert plan(network, max_multipliers=20).multipliers == 16
    modest = plan(network, frames_per_second=250)
    assert modest.multipliers == 8 and modest.frames_per_second >= 250
    with pytest.raises(DoesNotFit, match=f"about {plan(network).frames_per_second:,.0f} frames"):
        plan(network, frames_per_second=9000)


def test_a_saved_array_is_built_again(tmp_path):
    network, path = recipe("lenet5", 4), tmp_path / "plan.toml"
    plan(network, max_multipliers=16).save(path)
    assert plan(network, plan=path).multipliers == 16
    path.write_text(path.read_text().replace("units = 4", "units = 5"))
    with pytest.raises(BadInput, match="can be 2 x 4"):
        plan(network, plan=path)


def test_every_cycle_is_accounted_for():
    found = plan(recipe("lenet5", 4))
    assert sum(layer.cycles for layer in found.layers) == pytest.approx(
        found.interval_cycles, 0.001
    )
    spent = {layer.name: layer.spent for layer in found.layers}
    assert max(spent["conv2"], key=spent["conv2"].get) == "multiplying"
    assert max(spent["dense1"], key=spent["dense1"].get) == "loading"


def test_what_fits_no_memory_is_refused_with_the_room_that_there_is():
    small_flash = ICEBREAKER.flash.model_copy(update={"bytes": 20_000})
    with pytest.raises(DoesNotFit, match="the flash has room for 20,000"):
        plan(recipe("lenet5", 4), ICEBREAKER.model_copy(update={"flash": small_flash}))
    with pytest.raises(DoesNotFit, match="describes no flash"):
        plan(recipe("lenet5", 4), load_board("upduino3").chip)
    pools = [{"type": "pool", "size": 16}, {"type": "dense", "units": 400}]
    with pytest.raises(
        DoesNotFit, match=r"Its image takes [\d,]+ bytes, and there is room for 131,072"
    ):
        plan(sketched(pools, (400, 400, 1)))
