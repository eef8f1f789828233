"""The accelerator's Verilog against the reference, through its AXI4-Stream ports."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from amaranth import Module, Signal
from amaranth.sim import Simulator
from hypothesis import Phase, given, settings

from nearfab.accelerator.parts.arithmetic import add_up, shape_of
from nearfab.accelerator.parts.products import LogicMultiplier
from nearfab.accelerator.planner import find_plan
from nearfab.accelerator.streaming.engines import Folding
from nearfab.accelerator.streaming.layout import lay_out
from nearfab.accelerator.streaming.nodes import Queue
from nearfab.core import reference
from nearfab.core.chip import Chip
from nearfab.core.errors import GateFailed
from nearfab.core.integer import Span
from nearfab.core.network import INPUT, PIXELS, Add, Conv, Format, Network, Pool, Window
from nearfab.sim.core import CoreSimulation
from tests.accelerator.streaming.foldings import random_plan
from tests.strategies import EXTRA_BLOCKS, random_images, random_network, seeds

PATIENCE = 200_000
STALLS = [(0.5, 0.5), (0, 0.99), (0.95, 0)]


def chip(family="ecp5", dsps=100):
    return Chip(family=family, luts=10**5, dsps=dsps, brams=100, clock_mhz=50)


def simulation(plan, folder):
    plan.write(folder)
    return CoreSimulation(folder)


def check(plan, folder, images=None):
    network = plan.model.network
    images = random_images(network.input_shape, 24) if images is None else images
    expected, core = reference.logits(network, images), simulation(plan, folder)
    unhindered = core.run(images, patience=PATIENCE)
    np.testing.assert_array_equal(unhindered.logits, expected)
    assert unhindered.interval_cycles == pytest.approx(plan.interval_cycles, rel=0.01)
    for seed, stalls in enumerate(STALLS):
        np.testing.assert_array_equal(core.run(images, *stalls, seed, PATIENCE).logits, expected)


@settings(max_examples=14, phases=[Phase.generate])
@given(seeds)
def test_any_network_at_any_folding_is_exact_and_never_deadlocks(tmp_path_factory, seed):
    check(random_plan(random_network(seed), seed), tmp_path_factory.mktemp("core"))


@pytest.mark.parametrize("block", EXTRA_BLOCKS)
def test_tables_products_concatenations_and_border_averages_are_exact(tmp_path, block):
    seed = EXTRA_BLOCKS.index(block)
    check(random_plan(random_network(seed, extra=(block,)), seed), tmp_path)


def conv(weights, name="conv", source=INPUT, **fields):
    weights = np.asarray(weights, np.float32)
    bias = np.zeros(weights.shape[-1], np.float32)
    return Conv(name=name, inputs=(source,), weights=weights, bias=bias, **fields)


@pytest.mark.parametrize(
    ("family", "dsps", "bits", "signed", "per_dsp"),
    [
        ("ice40", 0, 8, True, 2),
        ("ice40", 100, 8, True, 2),
        ("ice40", 100, 8, False, 2),
        ("ecp5", 100, 4, False, 2),
        ("ecp5", 100, 3, True, 3),
    ],
)
def test_every_weight_times_every_value(tmp_path, family, dsps, bits, signed, per_dsp):
    weights = np.arange(-(1 << bits - 1), 1 << bits - 1)
    # Each weight sits beside every other in a DSP; the odd one pins each node's scale.
    columns = np.concatenate(
        [np.roll(weights, turn)[::step] for turn in (0, 3) for step in (1, -1)]
    )
    values = Format(bits=8 if bits > 3 else 4, signed=signed, exponent=0)
    layer = conv([[[columns, np.ones_like(columns)]]])
    network = Network((1, 1, 2), (layer,), values)
    plan = lay_out(network, chip(family, dsps), {"conv": Folding(lanes=2, outputs=4)})
    assert plan.engines[0].multiplies[0].products_per_dsp == per_dsp
    assert bool(plan.dsps) == bool(dsps)
    images = np.repeat(np.arange(values.low, values.high + 1), 2).reshape(-1, 1, 1, 2)
    np.testing.assert_array_equal(
        simulation(plan, tmp_path).run(images).logits, reference.logits(network, images)
    )


@pytest.mark.parametrize(
    ("family", "dsps", "bits", "signed"),
    [("ice40", 5, 6, False), ("ice40", 3, 7, True), ("ecp5", 10, 8, False), ("ecp5", 7, 8, True)],
)
def test_pairs_of_taps_share_a_multiplier(tmp_path, family, dsps, bits, signed):
    half, rng = 1 << bits - 1, np.random.default_rng(0)
    weights = rng.choice([-half, -1, 0, 1, half - 1], (1, 1, 10, 7))
    weights[0, 0, 0] = 1
    values = Format(bits=bits, signed=signed, exponent=0)
    network = Network((1, 1, 10), (conv(weights),), values)
    plan = lay_out(network, chip(family, dsps), {"conv": Folding(lanes=10, outputs=1)})
    assert not plan.engines[0].multiplies[0].pairs, "one unit has nobody to share with"
    network = Network((1, 2, 5), (conv(weights.reshape(1, 2, 5, 7)[..., :4]),), values)
    plan = lay_out(network, chip(family, dsps), {"conv": Folding(lanes=5, outputs=4)})
    assert plan.engines[0].multiplies[0].pairs
    images = rng.choice([values.low, 0, 1, values.high], (300, 1, 2, 5))
    np.testing.assert_array_equal(
        simulation(plan, tmp_path).run(images).logits, reference.logits(network, images)
    )


@pytest.mark.parametrize("signed", [False, True])
@pytest.mark.parametrize("weights", [(-1, 0), (-1, 1), (-2, 1), (-4, 3), (-7, 7), (-16, 15)])
def test_a_logic_multiplier_of_any_width_is_exact(weights, signed):
    values = Span(-4, 3) if signed else Span(0, 7)
    multiplier, m = LogicMultiplier(values, Span(*weights)), Module()
    value, weight = Signal(shape_of(values)), Signal(shape_of(multiplier.weights))
    total = add_up(m, multiplier.rows(m, value, weight) + multiplier.correction(m, [value]))

    async def bench(context):
        for x, w in product(range(values.low, values.high + 1), range(weights[0], weights[1] + 1)):
            context.set(value, x)
            context.set(weight, w)
            await context.tick().repeat(total.time)
            assert context.get(total.value) + multiplier.shortfall(np.array(w)) == x * w

    simulator = Simulator(m)
    simulator.add_clock(1e-6)
    simulator.add_testbench(bench)
    simulator.run()


@pytest.mark.parametrize(("inputs", "lanes", "depth"), [(120, 3, 0), (75, 1, 1024), (100, 2, 512)])
def test_weights_in_banks_of_block_ram_come_in_order(tmp_path, inputs, lanes, depth):
    weights = np.random.default_rng(0).integers(-31, 32, (1, inputs, 1, 30))
    network = Network((1, inputs, 1), (conv(weights),), PIXELS)
    plan = lay_out(network, chip(), {"conv": Folding(lanes=lanes)})
    assert plan.engines[0].multiplies[0].bank_depth == depth
    check(plan, tmp_path)


@pytest.mark.parametrize("rounding", ["floor", "even"])
def test_a_mean_of_six_rounds_exactly_at_every_sum(tmp_path, rounding):
    output = Format(8, signed=True, exponent=0, rounding=rounding)
    pool = Pool(name="mean", inputs=(INPUT,), kind="average", window=Window((1, 6)), output=output)
    network = Network((1, 6, 2), (pool,), Format(8, signed=True, exponent=0))
    sums = np.arange(-128 * 6, 127 * 6 + 1)
    images = ((sums[:, None] + np.arange(6)) // 6).reshape(-1, 1, 6, 1).repeat(2, axis=-1)
    check(find_plan(network, chip()), tmp_path, images)


def skip_connection():
    weights = np.random.default_rng(0).integers(-3, 4, (5, 5, 1, 1))
    branch = conv(weights, pads=(2, 2, 2, 2), output=Format(8, signed=True, exponent=4))
    network = Network((8, 8, 1), (branch, Add(name="sum", inputs=("conv", INPUT))), PIXELS)
    return lay_out(network, chip(), {"conv": Folding(lanes=1), "sum": Folding(lanes=1)})


def test_a_skip_connection_survives_backpressure(tmp_path):
    check(skip_connection(), tmp_path)


def test_a_skip_queue_shorter_than_the_model_says_is_caught_as_a_deadlock(tmp_path):
    plan = skip_connection()
    (queue,) = (node for node in plan.engines[1].branches[1] if isinstance(node, Queue))
    queue.limit = 4
    with pytest.raises(GateFailed, match="stopped after 0 of"):
        check(plan, tmp_path)


def test_layer_names_never_reach_the_verilog(tmp_path):
    plan = skip_connection()
    network = Network((8, 8, 1), (replace(plan.model.network.layers[0], name='x"; */ é'),), PIXELS)
    find_plan(network, chip()).write(tmp_path)
    assert not re.search('x";|é', (tmp_path / "core.v").read_text())
