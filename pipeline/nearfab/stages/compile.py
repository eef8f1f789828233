"""compile: quantized.onnx through hls4ml, into a Vitis HLS project and into Verilog."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from nearfab.core.errors import DoesNotFit, GateFailed
from nearfab.runner.run import Run
from nearfab.runner.stage import Job, Stage

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from nearfab.accelerator.plan import Plan
    from nearfab.core.network import Network

_TEST_VECTORS = 10


def _network(run: Run) -> Network:
    from nearfab.core.onnx import read_onnx

    return read_onnx(run.path("quantized.onnx"), run.dataset.shape)


def _check(run: Run) -> None:
    from nearfab.sim.native import find_compiler

    find_compiler()


def _build(job: Job) -> None:
    from nearfab.accelerator.planner import find_plan
    from nearfab.backend.convert import convert
    from nearfab.backend.rewrites import for_parser
    from nearfab.backend.vitis import write_project
    from nearfab.core import reference
    from nearfab.sim.test_bench import write_test_bench
    from nearfab.stages.gates import check_images

    run, plan = job.run, None
    network, goal = _network(run), run.settings.firmware
    vectors, _ = check_images(run.dataset.test, _TEST_VECTORS)
    job.sections["firmware"] = {"board": run.board.name}
    if run.board.hls_only:
        # The plan only suggests reuse factors here. Whether the design fits is for Vitis to say.
        with contextlib.suppress(DoesNotFit):
            plan = find_plan(network, run.board.chip, goal)
    else:
        rtl = job.out / "rtl"
        model = convert(
            for_parser(network), "Amaranth", output_dir=str(rtl), board=run.board, **dict(goal)
        )
        model.write()
        plan = model.accelerator.plan
        _record_plan(job, plan)
        write_test_bench(rtl, vectors, reference.logits(network, vectors))
    write_project(network, job.out / "hls", run.board, plan, vectors)


def _record_plan(job: Job, plan: Plan) -> None:
    """Predictions, until the gate measures the cycles and the bitstream stage the rest."""
    names = ("interval_cycles", "latency_cycles", "multipliers", "luts", "dsps", "brams")
    figures = {name: getattr(plan, name) for name in names}
    job.sections["firmware"] |= figures
    job.detail["predicted"] = figures
    job.detail["layers"] = [vars(layer) for layer in plan.layers]


def _gate(job: Job) -> None:
    from nearfab.backend.csim import simulate
    from nearfab.sim.core import CoreSimulation
    from nearfab.stages.gates import check_images

    run, settings = job.run, job.run.settings.firmware
    network = _network(run)
    c_images, c_indices = check_images(run.dataset.test, settings.c_images)
    job.figures["mismatches"] = 0
    with ThreadPoolExecutor(1) as beside:
        c_simulation = beside.submit(copy_context().run, simulate, job.out / "hls", c_images)
        if not run.board.hls_only:
            rtl_images, rtl_indices = check_images(run.dataset.test, settings.rtl_images)
            results = CoreSimulation(job.out / "rtl").run(rtl_images)
            _compare(job, "rtl", network, rtl_images, rtl_indices, results.logits)
            job.sections.setdefault("firmware", {}).update(
                interval_cycles=results.interval_cycles, latency_cycles=results.latency_cycles
            )
        logits = c_simulation.result()
    job.score(logits[: len(c_indices)], c_indices)
    _compare(job, "c", network, c_images, c_indices, logits)

    job.summary = f"exact in C ({len(c_indices):,} images)"
    if not run.board.hls_only:
        job.summary += (
            f" and RTL ({len(rtl_indices):,}); {results.interval_cycles:,} cycles a frame"
        )


def _compare(
    job: Job,
    kind: str,
    network: Network,
    images: NDArray[Any],
    indices: NDArray[Any],
    logits: NDArray[Any],
) -> None:
    from nearfab.core import reference
    from nearfab.stages.gates import mismatches

    wrong = mismatches(logits, reference.logits(network, images))
    job.figures["mismatches"] += wrong
    job.figures[f"{kind}_simulation"] = {"images": len(indices), "mismatches": wrong}
    if wrong:
        raise GateFailed(
            f"{kind.upper()} simulation differs from the integer reference on {wrong} of "
            f"{len(images)} images, so nothing was kept. No setting causes this: please report "
            "it, with quantized.onnx."
        )


STAGE = Stage(
    name="compile",
    outputs=("hls", "rtl"),
    depends=lambda run: [
        run.digest("quantized.onnx"),
        run.digest("dataset"),
        run.settings.firmware,
        run.board,
    ],
    build=_build,
    gate=_gate,
    gate_settings=("firmware.c_images", "firmware.rtl_images"),
    plans=True,
    check=_check,
    tools=("hls4ml", "amaranth"),
)
