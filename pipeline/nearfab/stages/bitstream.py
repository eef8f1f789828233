"""bitstream: the compiled core, with a link and a PLL around it, placed and routed."""

from __future__ import annotations

import json
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.peripherals import WIRING_FILE, pin_groups
from nearfab.runner.artifacts import classes
from nearfab.runner.run import Run
from nearfab.runner.stage import Job, Replan, Stage
from nearfab.stages import camera_gates
from nearfab.stages.certainty import certainty_of, recorded_rule

if TYPE_CHECKING:
    from nearfab.core.camera import Fit
    from nearfab.shell.answer.table import Meaning
    from nearfab.toolchain.routing import Overflow

_RESOURCES = ("luts", "dsps", "brams")
_SETTINGS = {"baud", "max_clock_mhz", "router_seed", "router_tries"}
# After an overflow: the share of the chip to aim for, and the least to shrink the plan by.
_SAFE_SHARE, _SHRINK = 0.9, 0.92
# A wider design tends to route a little slower.
_CLOCK_MARGIN = 0.95
_PROJECT_MARK = ".nearfab"


def _compiled(run: Run) -> dict[str, Any]:
    record = run.record("compile")
    assert record is not None
    return record.sections["firmware"]


def _fit(run: Run) -> Fit:
    return run.dataset.preparation.fit if run.settings.device.camera else "crop"


def _peripherals(run: Run) -> list[object]:
    """Nothing for a design without any, whose key they must not change."""
    settings = run.settings.device
    if not (groups := pin_groups(settings)):
        return []
    pins = [getattr(run.board, group) for group in groups]
    meaning = settings.camera and [recorded_rule(run.folder), classes(run.folder)]
    return [settings.camera, settings.host, _fit(run), pins, run.board.header, meaning]


def _meaning(run: Run) -> Meaning | None:
    from nearfab.shell.answer.table import Meaning

    if not run.settings.device.camera:
        return None
    return Meaning(certainty_of(run.folder), classes(run.folder))


def _vendor_project(run: Run) -> Path | None:
    from nearfab.toolchain.families import family_of
    from nearfab.toolchain.families.base import VendorFamily

    family = family_of(run.board)
    return run.path(family.project_folder) if isinstance(family, VendorFamily) else None


def _chosen_tools(run: Run) -> dict[str, str]:
    """Those that a variable names. The packaged ones are left out: an upgrade rebuilds nothing."""
    from nearfab.toolchain.families import tools_of

    used = () if run.board.hls_only else tools_of(run.board.chip.family)
    return {tool.variable: tool.version() for tool in used if tool.chosen}


def _check(run: Run) -> None:
    from nearfab.shell import baud
    from nearfab.toolchain.families import family_of

    if run.board.hls_only:
        return
    project = _vendor_project(run)
    if project and project.exists() and not (project / _PROJECT_MARK).exists():
        raise BadInput(f"nearfab did not make {project}. Move it, or choose another --out.")
    baud.timings(family_of(run.board), run.settings.device)
    _chosen_tools(run)
    if pin_groups(run.settings.device):
        camera_gates.check_peripherals(run)


def _build(job: Job) -> None:
    from nearfab.shell.bitstream import build_bitstream
    from nearfab.toolchain.routing import Overflow

    run = job.run
    if run.board.hls_only:
        return _build_hls(job)
    compiled, rate = _compiled(run), run.settings.firmware.frames_per_second
    interval = compiled["interval_cycles"]
    if run.settings.device.camera:
        camera_gates.check_pace(run, compiled)
    if folder := _vendor_project(run):
        # The project must outlive the stop that comes when the vendor's tools are missing.
        folder.mkdir(exist_ok=True)
        (folder / _PROJECT_MARK).touch()
    else:
        # The tools of a run that was killed may still be writing in its folder.
        folder = Path(tempfile.mkdtemp(dir=job.work)) / "bitstream"
    try:
        built = build_bitstream(
            run.path("rtl"),
            run.board,
            folder,
            run.settings.device,
            goal_mhz=rate and rate * interval / 1e6,
            latency_cycles=compiled["latency_cycles"],
            fit=_fit(run),
            meaning=_meaning(run),
        )
    except Overflow as overflow:
        raise _replan(run, overflow) from None
    shutil.copytree(folder, job.out / "bitstream")

    used = {name: getattr(built, name) for name in _RESOURCES}
    clocks = {"clock_mhz": built.clock_mhz, "fmax_mhz": built.fmax_mhz}
    rates = {
        "frames_per_second": built.clock_mhz * 1e6 / interval,
        "latency_ms": compiled["latency_cycles"] / built.clock_mhz / 1000,
    }
    job.sections["firmware"] = used | clocks | rates
    job.figures["reused_engine"] = built.reused
    job.detail |= {
        "used": used,
        "available": {name: getattr(run.board.chip, name) for name in _RESOURCES},
        "critical_path": built.critical_path,
        "notes": built.notes,
    }
    if (folder / WIRING_FILE).exists():
        job.detail["wiring"] = json.loads((folder / WIRING_FILE).read_bytes())
    job.summary = (
        f"{built.clock_mhz:.4g} MHz; {built.luts:,} LUTs ({built.luts / run.board.chip.luts:.0%}), "
        f"{built.dsps} DSPs, {built.brams} RAMs"
    ) + "; reused a routed engine, with no synthesis" * built.reused


def _build_hls(job: Job) -> None:
    from nearfab.toolchain import vendor

    if not shutil.which(vendor.VITIS[0]):
        raise vendor.missing("Vitis", vendor.VITIS, job.run.path("hls"))
    project = shutil.copytree(job.run.path("hls"), job.work / "hls", dirs_exist_ok=True)
    vendor.build_with_vitis(project)
    shutil.copytree(project, job.out / "bitstream")
    job.summary = "synthesised by Vitis; a design of your own must carry it"


def _replan(run: Run, overflow: Overflow) -> Replan:
    chip = run.board.chip
    planned = (_compiled(run)["luts"] + chip.reserved_luts) / chip.luts
    factor = min(_SHRINK, _SAFE_SHARE * chip.luts / overflow.used.luts)
    return Replan(str(overflow), planned * factor)


def _gate(job: Job) -> None:
    if job.run.board.hls_only:
        return
    info = DeviceInfo.load(job.out / "bitstream" / DEVICE_FILE)
    firmware, wanted = job.sections["firmware"], job.run.settings.firmware.frames_per_second
    if info.clock_mhz > firmware["fmax_mhz"]:
        raise GateFailed(
            f"The clock is {info.clock_mhz:.1f} MHz, but the design meets timing only up to "
            f"{firmware['fmax_mhz']:.1f} MHz. Lower device.max_clock_mhz."
        )
    if wanted and firmware["frames_per_second"] < wanted:
        raise Replan(
            f"At the {info.clock_mhz:.1f} MHz that it can run at, the core does "
            f"{firmware['frames_per_second']:,.0f} frames/s, not {wanted:,.0f}.",
            clock_mhz=min(info.clock_mhz, job.run.board.chip.clock_mhz) * _CLOCK_MARGIN,
        )
    if job.run.settings.device.camera:
        camera_gates.judge_accuracy(job)


def _distributions() -> tuple[str, ...]:
    from nearfab.toolchain.families import all_tools

    return ("amaranth", *(tool.package.replace("_", "-") for tool in all_tools()))


STAGE = Stage(
    name="bitstream",
    outputs=("bitstream",),
    depends=lambda run: [
        run.digest("hls" if run.board.hls_only else "rtl"),
        run.board,
        run.settings.device.model_dump(include=_SETTINGS),
        run.settings.firmware.frames_per_second,
        *_chosen_tools(run).items(),
        *_peripherals(run),
    ],
    build=_build,
    gate=_gate,
    gate_settings=("device.max_camera_loss",),
    check=_check,
    deploys=("bitstream", "rtl"),
    tools=_distributions,
)
