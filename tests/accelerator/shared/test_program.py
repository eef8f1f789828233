"""The compiler, through an interpreter of its programs."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearfab.accelerator.limits import Limits
from nearfab.accelerator.shared.bands import Banding, Segment
from nearfab.accelerator.shared.padding import Padding
from nearfab.accelerator.shared.plan import ArraySize
from nearfab.accelerator.shared.program import encode, runs_of
from nearfab.accelerator.shared.search import ARRAYS, lay_out
from nearfab.accelerator.shared.self_test import self_test
from nearfab.accelerator.shared.spec import Run, Widths
from nearfab.core import reference
from nearfab.core.board import load_board
from nearfab.core.functions import SIGMOID
from nearfab.core.integer import lower
from nearfab.core.network import (
    INPUT,
    PIXELS,
    Activation,
    Add,
    Concat,
    Format,
    Network,
    Pool,
    Product,
    Table,
    Window,
)
from tests.accelerator.shared import interpreter
from tests.accelerator.shared.engines import ROOMY, sketched
from tests.strategies import EXTRA_BLOCKS, random_images, random_network, seeds

arrays = st.sampled_from(ARRAYS)


def planned(network, array=(4, 8), chip=ROOMY):
    return lay_out(lower(network), Limits(chip), ArraySize(lanes=array[0], units=array[1]))


def check(plan, images=None):
    network = plan.model.network
    images = random_images(network.input_shape, 4)[2:] if images is None else images
    found = interpreter.logits(plan, images)
    np.testing.assert_array_equal(found, reference.logits(network, images))


@settings(max_examples=20)
@given(seeds, arrays)
def test_random_networks_are_exact(seed, array):
    check(planned(random_network(seed), array))


@pytest.mark.parametrize("block", EXTRA_BLOCKS)
@settings(max_examples=6)
@given(seeds, arrays)
def test_tables_products_concatenations_and_border_averages_are_exact(block, seed, array):
    check(planned(random_network(seed, extra=(block,)), array))


@settings(max_examples=20)
@given(seeds, arrays, st.randoms(use_true_random=True))
def test_bands_change_no_logit(seed, array, rng):
    def any_segments(banding, room):
        segments, stop = (
            [Segment(len(banding._work) - 1, len(banding._work))],
            len(banding._work) - 1,
        )
        while stop:
            start = rng.choice([at for at in range(stop) if banding.is_closed(at, stop)])
            bands = rng.randint(1, banding._work[stop - 1].output.shape[0])
            segments.insert(0, Segment(start, stop, bands))
            stop = start
        yield segments

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Banding, "options", any_segments)
        check(planned(random_network(seed, blocks=3, extra=EXTRA_BLOCKS), array))


@given(seeds, st.data())
def test_any_layer_can_give_the_logits(seed, data):
    network = random_network(seed, extra=EXTRA_BLOCKS)
    count = data.draw(st.integers(1, len(network.layers)))
    check(planned(replace(network, layers=network.layers[:count])))


@given(seeds)
def test_wide_maps_widen_the_engine(seed):
    first, *rest = (network := random_network(seed, blocks=1)).layers
    finer = first.output and replace(first.output, bits=12, exponent=first.output.exponent - 4)
    check(planned(replace(network, layers=(replace(first, output=finer), *rest))))


@pytest.mark.parametrize("rounding", ["floor", "even"])
@pytest.mark.parametrize("exponent", [-5, 0, 2])
@pytest.mark.parametrize("area", [3, 6, 12])
def test_a_mean_is_exact_for_every_sum(area, exponent, rounding):
    samples, output = Format(5, True, 0), Format(8, True, exponent, rounding)
    window = Window((1, area))
    mean = Pool(name="mean", inputs=(INPUT,), kind="average", window=window, output=output)
    sums = np.arange(samples.low * area, samples.high * area + 1)
    image = (sums[:, None] + np.arange(area)) // area
    network = Network((len(sums), area, 1), (mean,), samples)
    check(planned(network), image[None, ..., None])


def test_a_sum_of_maps_far_apart_in_scale_keeps_the_usual_engine():
    small = Add(name="small", inputs=(INPUT,), output=Format(8, False, -9))
    both = Add(name="both", inputs=(INPUT, "small"), activation=Activation(0.5))
    plan = planned(Network((2, 2, 3), (small, both), PIXELS))
    assert plan.spec.widths.weight_bits == 8
    check(plan)


def test_a_network_without_tables_or_products_gets_no_hardware_for_them():
    spec = planned(random_network(0)).spec
    assert (spec.lookup_slots, spec.gate_units, spec.table_parts) == (0, 0, 1)


def _table(source, channels, output):
    gains = np.linspace(4, 60, channels)
    return replace(
        Table.plain("table", source, SIGMOID, channels), input_gains=gains, output=output
    )


def test_a_table_and_a_concatenation_after_convs_take_no_pass():
    first, *_ = sketched([{"type": "conv", "units": 8, "kernel": 3}], (5, 5, 2)).layers
    second = replace(first, name="second", weights=-first.weights)
    table = _table("second", 8, replace(first.output, exponent=-8))
    first = replace(first, output=table.output)
    both = Concat(name="both", inputs=(first.name, "table"))
    mean = Pool(name="mean", inputs=("both",), kind="average", window=Window((2, 2)))
    plan = planned(Network((5, 5, 2), (first, second, table, both, mean), PIXELS))
    assert {each.layer for each in plan.passes} == {INPUT, first.name, "second", "mean"}
    check(plan)


def test_a_product_of_few_channels_can_be_concatenated():
    square = Product(name="square", inputs=(INPUT, INPUT), output=Format(8, False, 8))
    same = Add(name="same", inputs=(INPUT,), output=square.output)
    both = Concat(name="both", inputs=("square", "same"))
    check(planned(Network((3, 5, 2), (square, same, both), PIXELS)))


@pytest.mark.parametrize(("array", "bits"), [((2, 4), 8), ((4, 8), 16), ((8, 16), 8)])
def test_a_table_for_each_channel_is_loaded_in_turn(array, bits):
    table = _table(INPUT, 21, Format(bits, False, -bits))
    plan = planned(Network((2, 3, 21), (table,), PIXELS), array)
    assert plan.spec.widths.value_bits == 8
    assert plan.spec.lookup_slots <= 16
    check(plan)


@pytest.mark.parametrize("array", [(2, 4), (4, 4), (4, 8), (8, 8)])
def test_small_arrays_and_wide_sums_fill_the_programs_words(array):
    network = sketched([{"type": "dense", "units": 8}], (128, 128, 1), 8)
    plan = planned(network, array)
    assert plan.spec.widths.sum_bits > 26
    assert sum(map(len, encode(plan.spec, plan.passes, plan.streamed))) < 1.1 * network.weight_count
    check(plan)


def test_a_map_grows_into_the_image_that_it_is_made_from():
    conv = {"type": "conv", "units": 16, "kernel": 3, "stride": 2, "padding": "same"}
    steps = [conv, {**conv, "groups": 16}, {"type": "pool", "kind": "average", "size": 32}]
    plan = planned(sketched(steps, (128, 128, 3)), chip=load_board("icebreaker").chip)
    assert plan.spec.packs_image
    assert plan.spec.map_words * 4 <= 128 * 128 * 3 + 32 * 32 * 16


def test_maps_larger_than_the_memory_run_in_bands():
    convs = [{"type": "conv", "units": 32, "kernel": 3, "padding": "same"}]
    network = sketched([*convs, {"type": "pool", "size": 5, "stride": 4}], (48, 48, 1))
    assert np.prod(network.shapes["conv1"]) > 1 << 16
    plan = planned(network, chip=load_board("icebreaker").chip)
    assert plan.spec.maps_in_spram
    assert max(each.lines for each in plan.passes if each.layer == "conv1") < 30


@pytest.mark.parametrize("bands", [1, 2, 4])
def test_padding_wider_than_the_kernel(monkeypatch, bands):
    conv = {"type": "conv", "units": 3, "kernel": 1, "padding": 3}
    network = sketched(
        [{**conv, "padding": 0}, conv, {**conv, "kernel": 2, "padding": 0}], (3, 4, 1)
    )
    monkeypatch.setattr(Banding, "options", lambda *_: [[Segment(0, 3, bands), Segment(3, 4)]])
    check(planned(network))


def test_sums_longer_than_the_cache_run_in_parts():
    network = sketched([{"type": "conv", "units": 5, "kernel": (3, 4)}], (4, 5, 90))
    plan = planned(network, chip=load_board("icebreaker").chip)
    assert any(len(each.rows) and not each.rows.ends.any() for each in plan.passes)
    check(plan)


def test_rows_longer_than_a_loop_run_in_parts():
    steps = [{"type": "conv", "units": 8, "kernel": (1, 3), "padding": "same"}]
    check(planned(sketched([*steps, {"type": "pool", "size": (1, 50)}], (1, 1100, 2))))


def test_narrow_weights_take_fewer_words_and_the_planner_counts_them():
    sizes = []
    for bits in (2, 4, 8):
        plan = planned(sketched([{"type": "dense", "units": 64}], (16, 16, 1), bits))
        sizes.append(sum(map(len, encode(plan.spec, plan.passes, plan.streamed))))
        assert sizes[-1] == 4 * sum(runs_of(plan.spec, each).words for each in plan.passes)
        assert sizes[-1] < plan.model.weight_bytes + 1500
    assert sizes == sorted(set(sizes))


def test_the_interpreter_notices_missing_padding(monkeypatch):
    monkeypatch.setattr(Padding, "around", lambda *_: ())
    steps = [{"type": "conv", "units": 4, "kernel": 3, "padding": "same"}]
    with pytest.raises(AssertionError, match="not equal"):
        check(planned(sketched(steps, (6, 6, 4))))


@pytest.mark.parametrize("shape", [(1, 5, 1), (28, 28, 1), (49, 10, 1), (96, 96, 3), (1, 1, 640)])
def test_the_self_test_needs_only_the_usual_engine_and_uses_all_of_it(shape):
    spec = replace(planned(random_network(0)).spec, image=shape, widths=Widths())
    plan = planned(self_test(spec, PIXELS)[0])
    assert plan.spec.widths == Widths()
    kinds = {kind for each in plan.passes for kind in runs_of(spec, each).kinds.tolist()}
    assert kinds == {Run.DENSE, Run.DIAGONAL, Run.ZERO}
    assert {each.scale.only_negative for each in plan.passes if each.scale} == {False, True}
    assert any(each.rows.ends.sum() > 1 for each in plan.passes)
