"""The last two stages, on a small real accelerator that is routed once."""

import shutil
from dataclasses import replace

import pytest

from nearfab.core import reference
from nearfab.core.board import load_board
from nearfab.core.dataset import Dataset, Split
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.onnx import write_onnx
from nearfab.runner.folder import Record
from nearfab.runner.stage import Replan
from nearfab.shell import bitstream as building
from nearfab.sim.core import CoreSimulation
from nearfab.sim.pseudo_terminal import serve
from nearfab.stages import bitstream, device_test
from nearfab.toolchain.families.base import Resources
from nearfab.toolchain.routing import Overflow
from tests.hardware import cores
from tests.strategies import random_images

needs_icestorm = pytest.mark.needs("icebox_vlog")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """What the earlier stages would leave; and the bitstream, once a test has built it."""
    folder = tmp_path_factory.mktemp("run")
    plan = cores.compile_for(load_board("icebreaker"), folder / "rtl")
    write_onnx(cores.network(), folder / "quantized.onnx")
    images = random_images(cores.network().input_shape, 120)
    split = Split(images, reference.logits(cores.network(), images).argmax(axis=1))
    measured = vars(CoreSimulation(folder / "rtl").run(images[:32]))
    firmware = {name: measured[name] for name in ("interval_cycles", "latency_cycles")}
    dataset = Dataset(tuple("0123456789"), split, split, split)
    return {"folder": folder, "dataset": dataset, "firmware": firmware | {"luts": plan.luts}}


@pytest.fixture
def job_for(make_job, shared):
    def make(settings=None, **choices):
        job = make_job(settings, shared["dataset"], **choices)
        shutil.copytree(shared["folder"], job.run.folder.root, dirs_exist_ok=True)
        record = Record(stage="compile", sections={"firmware": dict(shared["firmware"])})
        job.run.record = {"compile": record}.get
        return job

    return make


@pytest.fixture
def built(job_for, shared):
    if "job" not in shared:
        job = job_for()
        bitstream.STAGE.build(job)
        bitstream.STAGE.gate(job)
        shutil.copytree(job.out / "bitstream", shared["folder"] / "bitstream")
        shared["job"] = job
    return shared["job"]


def test_the_bitstream_stage_reports_the_real_clock(built, shared):
    firmware = built.sections["firmware"]
    assert (built.out / "bitstream" / "top.bin").stat().st_size > 100_000
    assert 40 < firmware["clock_mhz"] <= min(firmware["fmax_mhz"], 50)
    interval = shared["firmware"]["interval_cycles"]
    assert firmware["frames_per_second"] == firmware["clock_mhz"] * 1e6 / interval
    assert firmware["dsps"] > 0 and firmware["brams"] > 0


def test_the_bitstream_gate_bites(built, job_for):
    firmware = built.sections["firmware"]
    with pytest.raises(GateFailed, match="meets timing only"):
        bitstream.STAGE.gate(replace(built, sections={"firmware": firmware | {"fmax_mhz": 30}}))
    greedy = job_for({"firmware": {"frames_per_second": 1.1 * firmware["frames_per_second"]}})
    with pytest.raises(Replan) as caught:
        bitstream.STAGE.gate(replace(built, run=greedy.run))
    assert caught.value.changes["clock_mhz"] < greedy.run.board.chip.clock_mhz


def test_an_overflow_asks_for_a_smaller_plan(job_for, shared, monkeypatch):
    def overflow(*arguments, **options):
        raise Overflow("Too large.", Resources(luts=6000, dsps=8, brams=30))

    monkeypatch.setattr(building, "build_bitstream", overflow)
    job = job_for()
    with pytest.raises(Replan, match="Too large") as caught:
        bitstream.STAGE.build(job)
    planned = shared["firmware"]["luts"] + job.run.board.chip.reserved_luts
    assert caught.value.changes["logic_share"] == pytest.approx(0.9 * planned / 6000)


@pytest.mark.parametrize("level", ["rtl", pytest.param("bitstream", marks=needs_icestorm)])
def test_a_simulated_board_passes(built, job_for, shared, level):
    job = job_for(level=level)
    device_test.STAGE.gate(job)
    assert job.figures == {"mismatches": 0, "accuracy": 1.0, "images": 100}
    section = job.sections["device"]
    assert (section["simulated"], section["level"], section["faults"]) == (True, level, 0)
    assert section["latency_cycles"] == shared["firmware"]["latency_cycles"]
    assert section["interval_cycles"] == shared["firmware"]["interval_cycles"]
    assert "simulated" in job.summary


def test_a_port_gets_the_whole_test_split(built, job_for):
    with serve(built.out / "bitstream", built.run.board) as port:
        job = job_for({"device": {"timeout_seconds": 60}}, port=port)
        device_test.STAGE.gate(job)
    assert (job.figures["images"], job.sections["device"]["simulated"]) == (120, False)


@needs_icestorm
def test_one_flipped_weight_bit_in_the_bitstream_fails(built, job_for):
    job = job_for(level="bitstream")
    cores.flip_weight_bit(job.run.path("bitstream/top.bin"), job.work)
    with pytest.raises(GateFailed, match="differ from the integer reference"):
        device_test.STAGE.gate(job)
    assert job.figures["mismatches"] > 0


@needs_icestorm
def test_a_damaged_bitstream_file_fails(built, job_for):
    job = job_for(level="bitstream")
    content = bytearray(job.run.path("bitstream/top.bin").read_bytes())
    content[50_000] ^= 1
    job.run.path("bitstream/top.bin").write_bytes(content)
    with pytest.raises(GateFailed, match="is damaged"):
        device_test.STAGE.gate(job)


def test_counters_unlike_the_report_fail(built, job_for):
    job = job_for({"device": {"images": 1}})
    job.run.record("compile").sections["firmware"]["interval_cycles"] *= 1.05
    with pytest.raises(GateFailed, match="counts interval_cycles"):
        device_test.STAGE.gate(job)


def test_vivado_is_called_if_it_is_there(job_for, fake_program, monkeypatch):
    job = job_for(board="arty-a7-35t")
    project = job.run.path("vivado")
    with monkeypatch.context() as without:
        without.setattr(shutil, "which", lambda name: None)
        with pytest.raises(BadInput, match=r"vivado -mode batch -source build\.tcl"):
            bitstream.STAGE.build(job)
    assert (project / "build.tcl").read_text().startswith("set part xc7a35ticsg324-1L\n")
    assert "PACKAGE_PIN E3" in (project / "top.xdc").read_text()
    bitstream.STAGE.check(job.run)

    fake_program("vivado", "echo -1 0.1 900 3 1 2 > result.txt; echo ERROR: Timing; exit 1")
    with pytest.raises(GateFailed, match=r"lower device\.max_clock_mhz"):
        bitstream.STAGE.build(job)
    fake_program("vivado", "echo 2 0.1 900 3 1 2 > result.txt; touch top.bit critical-path.txt")
    bitstream.STAGE.build(job)
    bitstream.STAGE.gate(job)
    expected = {"clock_mhz": 100, "fmax_mhz": 125, "luts": 900, "dsps": 3, "brams": 5}
    assert expected.items() <= job.sections["firmware"].items()


def test_a_users_own_vivado_folder_is_left_alone(job_for):
    job = job_for(board="arty-a7-35t")
    job.run.path("vivado").mkdir()
    with pytest.raises(BadInput, match="did not make"):
        bitstream.STAGE.check(job.run)


def test_vitis_is_called_if_it_is_there(job_for, fake_program, monkeypatch):
    job = job_for(board="pynq-z2")
    job.run.path("hls").mkdir()
    with monkeypatch.context() as without:
        without.setattr(shutil, "which", lambda name: None)
        with pytest.raises(BadInput, match=r"vitis-run --mode hls --tcl build_prj\.tcl"):
            bitstream.STAGE.build(job)
    fake_program("vitis-run", "touch synthesised")
    bitstream.STAGE.build(job)
    assert (job.out / "bitstream" / "synthesised").exists()
