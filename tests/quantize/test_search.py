from dataclasses import replace

import numpy as np
import pytest

from nearfab.core.board import load_board
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.quantize import fidelity, sensitivity
from nearfab.quantize.balancing import balance
from nearfab.quantize.posttraining import quantize
from nearfab.quantize.search import Search
from nearfab.quantize.target import Target
from nearfab.quantize.widths import Tensor, tensors

BOARD = Target(load_board("icebreaker").chip)


@pytest.fixture(scope="module")
def network(calibration_set):
    return balance(calibration_set.network, calibration_set.images)


@pytest.fixture(scope="module")
def measured(network, calibration_set):
    return sensitivity.measure(network, calibration_set, narrow=False)


@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_drift_forecasts_the_loss_of_a_calibrated_model_at_any_scale(scale):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 5, (200_000, 4))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    noisy = logits + rng.normal(0, 0.4, logits.shape)
    loss = 100 * (np.mean(logits.argmax(1) == labels) - np.mean(noisy.argmax(1) == labels))
    temperature = fidelity.fit_temperature(logits * scale, np.mean(logits.argmax(1) != labels))
    drift = fidelity.ClassFidelity(temperature).drift(logits * scale, noisy * scale)
    assert drift == pytest.approx(loss, rel=0.3)


def test_drift_sees_noise_that_changes_no_answer():
    labels = np.arange(300) % 3
    logits = 50.0 * np.eye(3)[labels]
    noisy = logits + np.random.default_rng(0).uniform(-20, 20, logits.shape)
    assert (noisy.argmax(axis=1) == labels).all()
    assert fidelity.ClassFidelity(fidelity.fit_temperature(logits, 0.0)).drift(logits, noisy) > 0.3


@pytest.mark.parametrize("bits", [3, 4, 6])
def test_sensitivities_add_up_to_the_real_drift(network, calibration_set, measured, bits):
    widths = dict.fromkeys(tensors(network), bits)
    real = calibration_set.drift(quantize(network, widths, calibration_set.images).network)
    assert 1 / 3 < sensitivity.predicted_drift(measured, widths) / real < 3


def test_a_looser_budget_buys_a_cheaper_design(network, measured):
    search = Search(network, measured, {}, BOARD)
    tight, loose = search.choose(0.005), search.choose(0.3)
    assert tight.drift <= 0.005
    assert loose.drift <= 0.3
    assert loose.cost.weight_bytes < tight.cost.weight_bytes
    assert loose.cost.rate > tight.cost.rate


def test_a_sensitive_layer_gets_more_bits(network, measured):
    touchy = Tensor("conv2", "weight")
    worse = measured | {touchy: {bits: 64 * drift for bits, drift in measured[touchy].items()}}
    usual, wary = (Search(network, each, {}, BOARD).choose(0.1) for each in (measured, worse))
    assert wary.widths[touchy] >= usual.widths[touchy] + 2


def test_goals_outrank_the_budget_and_fixed_widths_outrank_both(network, measured):
    fixed = {Tensor("conv1", "weight"): 7}
    free = Search(network, measured, fixed, BOARD).choose(0.005)
    goals = replace(BOARD, frames_per_second=free.cost.rate * 1.2, weight_bytes=600)
    choice = Search(network, measured, fixed, goals).choose(0.005)
    assert goals.missed(free.cost)
    assert not goals.missed(choice.cost)
    assert choice.widths.items() >= fixed.items()
    assert Search(network, measured, fixed, replace(goals, weight_bytes=100)).choose(0.005) is None


def test_a_shared_engine_is_given_every_bit_that_costs_no_speed(network, measured):
    shared = replace(BOARD, limits=FirmwareSettings(style="shared"))
    search = Search(network, measured, {}, shared)
    choice = search.choose(0.3)
    assert all(bits == 8 for tensor, bits in choice.widths.items() if tensor.kind == "activation")
    assert choice.drift < search.within(0.3).drift / 4
    assert choice.cost.rate > 0.99 * search.within(0.3).cost.rate


def test_a_latency_goal_compares_latencies(network):
    target = replace(BOARD, limits=FirmwareSettings(goal="latency"))
    cost = target.forecast(network, dict.fromkeys(tensors(network), 4))
    assert cost.speed == BOARD.chip.clock_mhz * 1e6 / cost.plan.latency_cycles < cost.rate
    assert "ms a frame" in str(cost)
