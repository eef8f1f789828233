import re
import shutil
import subprocess

import numpy as np
import pytest

from nearfab.accelerator.planner import find_plan
from nearfab.core.board import load_board
from nearfab.core.network import INPUT, PIXELS, Conv, Network
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.toolchain import tools
from tests.hardware import cores


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("rtl") for name in ("icebreaker", "arty-a7-35t")}
    return {name: (rtl, cores.compile_for(load_board(name), rtl)) for name, rtl in folders.items()}


def run_bench(folder):
    command = "iverilog -o testbench *.v && vvp testbench"
    assert command in (folder / "testbench.v").read_text()
    return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True)


@pytest.mark.needs("iverilog")
@pytest.mark.parametrize("board", ["icebreaker", "arty-a7-35t"])
def test_the_bench_passes_in_icarus_and_fails_on_a_wrong_logit(compiled, board, tmp_path):
    folder = shutil.copytree(compiled[board][0], tmp_path / "rtl")
    done = run_bench(folder)
    assert (done.returncode, done.stdout.splitlines()[:1]) == (0, ["PASS: 8 frames"]), done

    first, rest = (folder / "logits.hex").read_text().split("\n", 1)
    (folder / "logits.hex").write_text(f"{int(first, 16) ^ 1:0{len(first)}x}\n{rest}")
    done = run_bench(folder)
    assert done.returncode and "FAIL: frame 0, class 0" in done.stdout


@pytest.mark.needs("verilator")
def test_verilator_finds_no_errors(compiled):
    command = ["verilator", "--lint-only", "-Wno-fatal", "--top-module", "nearfab_core", "core.v"]
    done = subprocess.run(command, cwd=compiled["arty-a7-35t"][0], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # Yosys writes arithmetic with implicit widening, and `case` statements with no default.
    assert set(re.findall(r"%Warning-(\w+)", done.stderr)) <= {"WIDTH", "CASEINCOMPLETE"}


def test_synth_xilinx_maps_multipliers_to_dsps_and_weights_to_ram(tmp_path):
    weights = np.random.default_rng(0).integers(-127, 128, (16, 16, 1, 10)).astype(np.float32)
    dense = Conv(name="dense", inputs=(INPUT,), weights=weights, bias=np.zeros(10, np.float32))
    chip, goal = load_board("arty-a7-35t").chip, FirmwareSettings(max_multipliers=2)
    plan = find_plan(Network((16, 16, 1), (dense,), PIXELS), chip, goal)
    plan.write(tmp_path)
    script = ["read_verilog core.v", "synth_xilinx -flatten -top nearfab_core -run :map_ffram"]
    log = tools.yosys([*script, "stat"], tmp_path)
    cells = {cell: int(n) for n, cell in re.findall(r"^ +(\d+) +(\S+)$", log, re.M)}
    assert cells["DSP48E1"] == plan.dsps > 0
    assert "$mul" not in cells
    assert cells.get("RAMB18E1", 0) + 2 * cells.get("RAMB36E1", 0) == plan.brams
    assert re.search(r"mapping memory \S*multiply\S* via \$__XILINX_BLOCKRAM", log)
