"""What a design with a camera must pass, in the bitstream and device-test stages."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.peripherals import connected
from nearfab.runner.run import Run
from nearfab.runner.stage import Job
from nearfab.stages.certainty import certainty_of

if TYPE_CHECKING:
    from nearfab.board.driver import Device
    from nearfab.core.camera import View
    from nearfab.core.network import Network

_ACCURACY_IMAGES = 2000
_ACCURACY_MACS = 2e10
_SIMULATED_PICTURES = 6
_SIMULATED_CYCLES = 20e6


def view_of(run: Run) -> View:
    from nearfab.core.camera import SENSORS, View

    assert run.settings.device.camera
    preparation = run.dataset.preparation
    if not preparation.is_picture:
        raise BadInput("device.camera is for pictures, and these data are other measurements.")
    return View(SENSORS[run.settings.device.camera], run.dataset.shape, preparation.fit)


def check_peripherals(run: Run) -> None:
    connected(run.board, run.settings.device, len(run.dataset.classes))
    if run.settings.device.camera:
        view_of(run)


def check_pace(run: Run, compiled: dict[str, Any]) -> None:
    """A streaming core works on a frame as it arrives, and there is no buffer to slow that down."""
    from nearfab.core.camera import speed_of

    cycles = view_of(run).scan_cycles * speed_of(run.board.chip)
    if compiled.get("style") != "shared" and compiled["interval_cycles"] > cycles:
        needed = math.ceil(run.board.chip.clock_mhz * 1e6 / cycles)
        raise GateFailed(
            f"The streaming core takes {compiled['interval_cycles']:,} cycles for a frame that "
            f"the camera sends in {cycles:,}. Use firmware.style = shared, or a core of at least "
            f"{needed} frames/s."
        )


def _network(run: Run) -> Network:
    from nearfab.core.onnx import read_onnx

    return read_onnx(run.path("quantized.onnx"), run.dataset.shape)


def judge_accuracy(job: Job) -> None:
    """Test images become scenes, and go through the integer references of scaler and network."""
    from nearfab.core import metrics, reference
    from nearfab.stages.gates import check_images, compare

    run, view, network = job.run, view_of(job.run), _network(job.run)
    affordable = max(min(int(_ACCURACY_MACS / max(network.macs, 1)), _ACCURACY_IMAGES), 1)
    _, indices = check_images(run.dataset.test, affordable)
    images, labels = run.dataset.test.images[indices], run.dataset.test.labels[indices]
    before, after = (reference.logits(network, each) for each in (images, view.through(images)))
    without, through = (metrics.accuracy(logits, labels) for logits in (before, after))
    figures = {"images": len(labels), "accuracy": through, "accuracy_without": without}
    job.figures["camera"] = {"sensor": view.sensor.name, "fit": view.fit, **figures}
    allowed = run.settings.device.max_camera_loss
    if compare(before, after, labels).exceeds(allowed / 100):
        advice = "Train on pictures from `nearfab capture`"
        if view.channels < view.shape[2]:
            advice = "The sensor is grey and the network is not: use device.camera = ov7670"
        raise GateFailed(
            f"Through the {view.sensor.name} and its scaler, test accuracy falls from "
            f"{without:.2%} to {through:.2%}, and device.max_camera_loss is {allowed:g} points. "
            f"{advice}, or raise that limit."
        )


def judge_device(job: Job, device: Device) -> str:
    """Returns a few words for the summary. Raises DeviceError if the sensor sends nothing."""
    if job.run.port:
        status = device.camera_answer()
        job.sections["device"]["camera"] = {"dropped": status.dropped, "broken": status.broken}
        return f"the {device.info.camera} sends whole frames"
    summary = judge_verilog(job, device.info.latency_cycles)
    if job.run.level == "bitstream":
        _judge_circuit(job)
    return summary


def _judge_circuit(job: Job) -> None:
    """At gate level only the pins can be seen."""
    from nearfab.core import reference
    from nearfab.sim.camera import first_answer
    from nearfab.sim.connect import simulate

    run = job.run
    pictures = run.dataset.test.images[:1]
    found = first_answer(simulate(run.path("bitstream"), run.board, run.level), pictures[0])
    frames = view_of(run).through(pictures)
    due = certainty_of(run.folder).answers(frames, reference.logits(_network(run), frames))
    if (found.label, found.sure) != (due.classes[0], due.sure[0]):
        raise GateFailed(
            "At gate level, the answer on the pins differs from the integer reference. Delete the "
            "bitstream folder to build it again; if that fails too, report it."
        )


def judge_verilog(job: Job, latency_cycles: int) -> str:
    """Test images before the sensor's model, and the answers at the pins."""
    from nearfab.core import reference
    from nearfab.sim.camera import through_camera
    from nearfab.stages.gates import check_images, mismatches

    run, view = job.run, view_of(job.run)
    affordable = int(_SIMULATED_CYCLES / (latency_cycles + view.sensor.frame_cycles))
    images, indices = check_images(run.dataset.test, max(min(_SIMULATED_PICTURES, affordable), 2))
    # The last of the extreme images is noise, which no pixel could slip in unseen.
    pictures = [*images[: len(indices)], images[-1]]
    watched = through_camera(run.path("bitstream"), run.board, pictures)
    frames = view.through(pictures)
    logits = reference.logits(_network(run), frames)
    answers = certainty_of(run.folder).answers(frames, logits)
    _, *on_pins = zip(*watched.answers, strict=True)
    wrong = {
        "scaled frames": mismatches(*(x.reshape(len(x), -1) for x in (watched.frames, frames))),
        "frames' logits": mismatches(watched.logits, logits),
        "answers on the pins": int(
            ((answers.classes != on_pins[0]) | (answers.sure != on_pins[1])).sum()
        ),
    }
    job.sections["device"]["camera"] = {
        "frames": len(pictures),
        "frames_per_second": watched.frames_per_second,
        "sensor_frames_per_second": watched.sensor_frames_per_second,
    }
    for what, count in wrong.items():
        if count:
            job.figures["mismatches"] = count
            raise GateFailed(
                f"Through the simulated {view.sensor.name}, {count} of {len(pictures)} {what} "
                "differ from the integer reference. No setting causes this: please report it."
            )
    return f"{watched.frames_per_second:.3g} through a simulated {view.sensor.name}"
