"""compile: quantized.onnx through hls4ml, into a Vitis HLS project and into Verilog."""

from __future__ import annotations

import contextlib
import logging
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

log = logging.getLogger(__name__)

_TEST_VECTORS = 10
_C_IMAGES, _RTL_IMAGES = 1000, 256
_C_MACS = 600_000_000
"""About eight CPU seconds of C simulation."""
_MOST_VITIS_WEIGHTS = 400_000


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
            plan = find_plan(
                network, run.board.chip, goal.model_copy(update={"style": "streaming"})
            )
    else:
        rtl = job.out / "rtl"
        model = convert(
            for_parser(network), "Amaranth", output_dir=str(rtl), board=run.board, **dict(goal)
        )
        model.write()
        plan = model.accelerator.plan
        _record_plan(job, plan)
        write_test_bench(rtl, vectors, reference.logits(network, vectors))
        if plan.style == "shared" and network.weight_count > _MOST_VITIS_WEIGHTS:
            job.figures["vitis_left_out"] = reason = (
                f"There is no Vitis project: hls4ml keeps every weight on the chip, and these "
                f"{network.weight_count:,} are far too many. An HLS-only --board gets one."
            )
            log.info(reason)
            return
    # The shared engine's multipliers belong to no one layer, so they suggest nothing to Vitis.
    folded = plan if plan and plan.style == "streaming" else None
    write_project(network, job.out / "hls", run.board, folded, vectors)


def _record_plan(job: Job, plan: Plan) -> None:
    """Predictions, until the gate measures the cycles and the bitstream stage the rest."""
    names = ("interval_cycles", "latency_cycles", "multipliers", "luts", "dsps", "brams")
    figures = {name: getattr(plan, name) for name in names}
    job.sections["firmware"] |= figures | {
        "style": plan.style,
        "style_reason": plan.reason,
        "planned_clock_mhz": plan.chip.clock_mhz,
    }
    job.detail["predicted"] = figures
    job.detail["layers"] = [vars(layer) for layer in plan.layers]


def _gate(job: Job) -> None:
    from nearfab.backend.csim import simulate
    from nearfab.sim.core import CoreSimulation, affordable_images
    from nearfab.stages.gates import check_images

    run, settings, firmware = job.run, job.run.settings.firmware, job.sections["firmware"]
    network, test = _network(run), run.dataset.test
    checked: dict[str, tuple[NDArray[Any], NDArray[Any], NDArray[Any]]] = {}

    def simulate_c() -> None:
        affordable = min(max(_C_MACS // max(network.macs, 1), 1), _C_IMAGES)
        images, indices = check_images(test, settings.c_images or affordable)
        checked["c"] = images, indices, simulate(job.out / "hls", images)

    with ThreadPoolExecutor(1) as beside:
        has_project = "vitis_left_out" not in job.figures
        c_simulation = beside.submit(copy_context().run, simulate_c) if has_project else None
        if not run.board.hls_only:
            affordable = affordable_images(
                _RTL_IMAGES, firmware["interval_cycles"], firmware["luts"]
            )
            images, indices = check_images(test, settings.rtl_images or affordable)
            results = CoreSimulation(job.out / "rtl").run(images)
            checked["rtl"] = images, indices, results.logits
            firmware.update(
                interval_cycles=results.interval_cycles, latency_cycles=results.latency_cycles
            )
        if c_simulation:
            c_simulation.result()

    _, indices, logits = checked.get("c") or checked["rtl"]
    job.score(logits[: len(indices)], indices)
    job.figures["mismatches"] = 0
    for kind in sorted(checked, reverse=True):
        _compare(job, kind, network, *checked[kind])
    counts = (f"{kind.upper()} ({len(checked[kind][1]):,} images)" for kind in sorted(checked))
    job.summary = f"exact in {' and '.join(counts)}"
    if not run.board.hls_only:
        style = "shared engine, " * (firmware.get("style") == "shared")
        job.summary += f"; {style}{results.interval_cycles:,} cycles a frame"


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
