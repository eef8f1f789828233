"""The gateware, simulated at its ports."""

import shutil
import subprocess

import numpy as np
import pytest

from nearfab.accelerator.limits import Limits
from nearfab.accelerator.shared.plan import ArraySize
from nearfab.accelerator.shared.search import lay_out
from nearfab.core import reference
from nearfab.core.board import load_board
from nearfab.core.integer import lower
from nearfab.core.ports import SELF_TEST, VECTORS
from nearfab.sim.core import CoreSimulation
from nearfab.sim.test_bench import write_test_bench
from tests.accelerator.shared.engines import ROOMY, check_core, sketched
from tests.strategies import EXTRA_BLOCKS, random_images, random_network

pytestmark = pytest.mark.needs("c++")

ICEBREAKER, ULX3S = (load_board(name).chip for name in ("icebreaker", "ulx3s-85f"))


def written(network, chip, lanes, units, folder):
    plan = lay_out(lower(network), Limits(chip), ArraySize(lanes=lanes, units=units))
    plan.write(folder)
    return plan


@pytest.mark.parametrize(
    ("seed", "chip", "lanes", "units"),
    [(2, ICEBREAKER, 4, 8), (28, ULX3S, 8, 16), (49, ROOMY, 2, 4)],
    ids=["SPRAM", "block RAM", "program built in"],
)
def test_random_networks_are_exact_and_on_time(tmp_path, seed, chip, lanes, units):
    network = random_network(seed, blocks=5, extra=EXTRA_BLOCKS)
    check_core(written(network, chip, lanes, units, tmp_path), tmp_path)


def test_one_engine_runs_other_networks_and_streams_what_is_not_resident(tmp_path):
    conv = {"type": "conv", "units": 12, "kernel": 3, "padding": "same"}
    depthwise = [conv, {**conv, "groups": 12}, {"type": "pool", "kind": "average", "size": 3}]
    large = [conv, {"type": "dense", "units": 70}]
    for name, steps, classes in (("small", depthwise, 3), ("large", large, 11)):
        network = sketched(steps, (12, 12, 1), 7, classes)
        check_core(written(network, ICEBREAKER, 4, 8, tmp_path / name), tmp_path / name)
    assert (tmp_path / "small/core.v").read_text() == (tmp_path / "large/core.v").read_text()
    assert (tmp_path / "large/streamed.bin").stat().st_size > 30_000

    words = np.fromfile(tmp_path / "large/streamed.bin", "<u4")
    words[len(words) // 2 :][:8] ^= 0xFFFF
    words.tofile(tmp_path / "large/streamed.bin")
    images = random_images(network.input_shape, 4)
    found = CoreSimulation(tmp_path / "large").run(images, patience=1_000_000).logits
    assert not np.array_equal(found, reference.logits(network, images))


def test_a_large_image_is_packed_into_all_of_the_spram(tmp_path):
    conv = {"type": "conv", "units": 4, "kernel": 3, "stride": 7, "padding": "same"}
    network = sketched([conv, {"type": "pool", "size": 9}], (187, 190, 3))
    plan = written(network, ICEBREAKER, 4, 4, tmp_path)
    assert (plan.spec.packs_image, plan.spec.has_resident) == (True, False)
    check_core(plan, tmp_path)


def test_the_self_test_runs_on_the_models_engine(tmp_path):
    network = random_network(49, blocks=5, extra=EXTRA_BLOCKS)
    spec = written(network, ICEBREAKER, 4, 8, tmp_path).spec
    assert spec.lookup_slots
    assert spec.gate_units
    shutil.copy(tmp_path / "core.v", tmp_path / SELF_TEST)
    with np.load(tmp_path / SELF_TEST / VECTORS) as vectors:
        found = CoreSimulation(tmp_path / SELF_TEST).run(vectors["images"]).logits
        np.testing.assert_array_equal(found, vectors["logits"])
    assert len(np.unique(found)) == found.size


@pytest.mark.needs("iverilog")
@pytest.mark.parametrize("chip", [ICEBREAKER, ULX3S], ids=["SPRAM", "block RAM"])
def test_the_test_bench_feeds_the_program(tmp_path, chip):
    network = random_network(3)
    written(network, chip, 4, 4, tmp_path)
    images = random_images(network.input_shape, 4)[2:]
    write_test_bench(tmp_path, images, reference.logits(network, images))
    command = "iverilog -o testbench *.v && vvp testbench"
    done = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
    assert "PASS: 2 frames" in done.stdout, done.stdout + done.stderr
