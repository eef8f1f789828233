"""The systolic array, simulated at its ports."""

import pytest

from nearfab.accelerator.planner import find_plan
from nearfab.core.board import load_board
from nearfab.core.errors import DoesNotFit
from nearfab.core.network import LINEAR, PIXELS, Network, Window
from nearfab.core.settings.firmware import FirmwareSettings
from tests.accelerator.shared.engines import check_core, sketched
from tests.strategies import _Builder

ULX3S = load_board("ulx3s-85f").chip
SYSTOLIC = FirmwareSettings(style="systolic")


def random_chain(seed):
    build = _Builder(seed, None)

    def dense(units, **options):
        build.conv(Window(build.shape[:2]), units, 1, **options)

    def scale():
        build.conv(Window((1, 1)), build.shape[2], build.shape[2])

    scale()
    dense(19)
    build.table()
    dense(2)
    dense(build.pick(9, 23), activation=LINEAR, rounded=False)
    scale()
    scale()
    dense(build.pick(1, 14), activation=LINEAR, rounded=False)
    return Network(build.input_shape, tuple(build.layers), PIXELS)


def of_length(network, units, folder):
    (folder / "plan.toml").write_text(f"format = 1\n[systolic]\nunits = {units}\n")
    return find_plan(network, ULX3S, FirmwareSettings(plan=folder / "plan.toml"))


@pytest.mark.needs("c++")
@pytest.mark.parametrize(("seed", "units"), [(0, 6), (1, 23)])
def test_random_chains_are_exact_and_on_time(tmp_path, seed, units):
    plan = of_length(random_chain(seed), units, tmp_path)
    plan.write(tmp_path)
    check_core(plan, tmp_path)


def test_it_is_chosen_for_the_latency_of_wide_dense_layers(tmp_path):
    network = sketched([{"type": "dense", "units": 128}] * 6, (1, 128, 1), 8)
    plan = find_plan(network, ULX3S, FirmwareSettings(goal="latency"))
    assert (plan.style, plan.array.units) == ("systolic", 128)
    plan.save(tmp_path / "plan.toml")
    again = find_plan(network, ULX3S, FirmwareSettings(plan=tmp_path / "plan.toml"))
    assert again.latency_cycles == plan.latency_cycles < 7 * 160

    slower = SYSTOLIC.model_copy(update={"frames_per_second": plan.frames_per_second / 3})
    assert find_plan(network, ULX3S, slower).dsps < plan.dsps / 2


def test_what_it_cannot_run_is_refused_with_the_reason():
    with pytest.raises(DoesNotFit, match="layer 'conv1' is not one"):
        find_plan(sketched([{"type": "conv", "units": 4, "kernel": 3}], (6, 6, 1)), ULX3S, SYSTOLIC)
    with pytest.raises(DoesNotFit, match="DSPs of 18 bits"):
        find_plan(random_chain(0), load_board("icebreaker").chip, SYSTOLIC)
    with pytest.raises(DoesNotFit, match="block RAMs where"):
        find_plan(sketched([{"type": "dense", "units": 900}], (30, 30, 1), 8), ULX3S, SYSTOLIC)
