"""device-test: images over the board's serial link, and every logit back."""

import logging
import math
from typing import Any

from nearfab.core import progress
from nearfab.core.errors import BadInput, GateFailed
from nearfab.runner.run import Run
from nearfab.runner.stage import Job, Stage
from nearfab.stages.camera_gates import judge_device

log = logging.getLogger(__name__)

_SIMULATED_IMAGES = 100
# The device and the compile stage average the interval over different frames.
# For the shared engine, compile also has ideal memories where the device has real controllers.
_COUNTER_TOLERANCE = {"streaming": 0.01, "systolic": 0.01, "shared": 0.05}
_COUNTED_FRAMES = {"streaming": 8, "systolic": 8, "shared": 1}


def _check(run: Run) -> None:
    if run.port and run.level != "rtl":
        raise BadInput("--level chooses a simulation, so it does not go with --port.")
    if run.level == "bitstream":
        from nearfab.sim import gate_level

        gate_level.check_possible(run.board)


def _what_runs(run: Run) -> str:
    if run.port:
        return f"the board at {run.port}"
    if run.level == "rtl":
        return "a simulated board"
    from nearfab.toolchain.families import family_of

    if family_of(run.board).simulated_from == "bitstream":
        return "the simulated bitstream"
    return "the simulated netlist (as synthesised, before routing)"


def _compiled(run: Run) -> dict[str, Any]:
    record = run.record("compile")
    assert record is not None
    return record.sections["firmware"]


def _style(run: Run) -> str:
    return _compiled(run).get("style", "streaming")


def _simulated_images(run: Run) -> int:
    from nearfab.sim.core import affordable_images

    firmware = _compiled(run)
    count = affordable_images(_SIMULATED_IMAGES, firmware["interval_cycles"], firmware["luts"])
    is_slow = run.level == "bitstream" and _style(run) == "shared"
    return max(count // 10, 1) if is_slow else count


def _gate(job: Job) -> None:
    from nearfab.board.driver import DeviceError
    from nearfab.core import reference
    from nearfab.core.onnx import read_onnx
    from nearfab.sim.connect import open_device
    from nearfab.stages.gates import check_images, mismatches

    run, settings = job.run, job.run.settings.device
    count = settings.images or (None if run.port else _simulated_images(run))
    images, indices = check_images(run.dataset.test, count)
    section = job.sections["device"] = {"simulated": not run.port}
    section |= {"level": "board" if run.port else run.level, "subject": _what_runs(run)}
    folder = run.path("bitstream")
    try:
        with (
            progress.task(f"Testing {_what_runs(run)}", len(images)) as advance,
            open_device(folder, run.board, run.port, run.level, settings.timeout_seconds) as device,
        ):
            start = device.pipe.now()
            logits = device.logits(images, advance)
            rate = len(images) / (device.pipe.now() - start)
            counters = vars(device.counters(_COUNTED_FRAMES[_style(run)]))
            seeing = [judge_device(job, device)] if device.info.camera else []
    except DeviceError as error:
        raise GateFailed(str(error)) from None

    network = read_onnx(run.path("quantized.onnx"), run.dataset.shape)
    wrong = job.figures["mismatches"] = mismatches(logits, reference.logits(network, images))
    job.score(logits[: len(indices)], indices)
    section |= {"link_frames_per_second": rate, "baud": device.info.baud, **counters}
    section["faults"] = len(device.faults)
    job.summary = ", ".join(
        [f"exact on {_what_runs(run)}; {rate:,.0f} frames/s over the link", *seeing]
    )
    if wrong:
        job.summary = ""
        advice = (
            "Check its power, and try a lower device.max_clock_mhz."
            if run.port
            else "Delete the bitstream folder to build it again; if that fails too, report it."
        )
        raise GateFailed(
            f"On {_what_runs(run)}, {wrong} of {len(images)} images differ from the integer "
            f"reference. {advice}"
        )
    _compare_counters(run, counters)
    if device.faults:
        log.warning(
            "The link recovered from %d faults (the last: %s). A lower device.baud may cure them.",
            len(device.faults),
            device.faults[-1],
        )


def _compare_counters(run: Run, counters: dict[str, int]) -> None:
    for name, measured in counters.items():
        reported = _compiled(run)[name]
        if not math.isclose(measured, reported, rel_tol=_COUNTER_TOLERANCE[_style(run)]):
            raise GateFailed(
                f"The device counts {name} = {measured:,}, but compile measured {reported:,}. "
                "No setting causes this: please report it, with quantized.onnx."
            )


STAGE = Stage(
    name="device-test",
    outputs=(),
    depends=lambda run: [
        *(run.digest(output) for output in ("bitstream", "quantized.onnx", "dataset")),
        run.settings.device.images,
        run.port,
        run.level,
    ],
    build=lambda job: None,
    gate=_gate,
    check=_check,
    observes=lambda run: "bitstream" if run.port else None,
)
