"""Placement and routing with nextpnr, and what its log tells."""

import logging
import math
import os
import re
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import psutil

from nearfab.core import progress
from nearfab.core.errors import BadInput, DoesNotFit
from nearfab.core.ports import CYCLES_PER_SCK, FASTEST_SCK_MHZ
from nearfab.core.settings.device import DeviceSettings
from nearfab.toolchain import tools
from nearfab.toolchain.families.base import NETLIST, OpenFamily, Resources

log = logging.getLogger(__name__)

_MISWIRED = re.compile(r"\b(pins?|package|option|PLL|speed grade)\b", re.I)
_CROWDED = re.compile(r"place|expand region|rout(e|ing)|stopped after", re.I)
# The heap placer gives a cell (cells ** 2 / this) tries. With its default of 8, a chip that is too
# crowded takes many minutes to fail. At 500, it gives up on designs that it could place.
_PLACER_IMPATIENCE = 200
# The static placer has no limit of its own, and never ends on a design that cannot fit.
_USUAL_PLACER_STEPS, _MOST_PLACER_STEPS = 600, 4000
_SPREADING_SHARE, _ROUTING_SHARE = 0.35, 0.45
_LEAST_TIMEOUT = 900
# Seeds differ by a fifth in their clock. On a large design, only a poor one is worth another try.
_LARGE_LUTS, _POOR_CLOCK = 25_000, 0.8
# About twice what a router takes, for each LUT that the chip has.
_ROUTER_BYTES_PER_LUT, _LEAST_ROUTER_BYTES = 25_000, 2**29
_MOST_ROUTERS = 8
_SCK = "spi_sck"


class Overflow(DoesNotFit):
    """The chip cannot hold or route the design. `used` is what it would take."""

    def __init__(self, message: str, used: Resources) -> None:
        super().__init__(message)
        self.used = used


@dataclass(frozen=True)
class Routing:
    seed: int
    log: str
    fmax_mhz: float
    """With what nextpnr is known to leave out."""

    @property
    def critical_path(self) -> str:
        paths = re.findall(r"Critical path report for clock.*?ns routing", self.log, re.S)
        return "\n".join(paths).replace("Info: ", "")


def reported_mhz(output: str) -> float:
    """nextpnr's own figure. 0 after a hold violation, which no clock is slow enough to cure."""
    final = output.rpartition("Routing complete")[2]
    if "Hold/min time violation" in final:
        return 0
    clocks = re.findall(r"Max frequency for clock (.*): ([\d.]+) MHz", final)
    return min(float(mhz) for name, mhz in clocks if _SCK not in name)


def mhz_for_spi(output: str, family: OpenFamily) -> float:
    """The fastest clock whose SCK the routed SPI port keeps up with, at its pins as well."""
    final = output.rpartition("Routing complete")[2]
    limits = [*map(float, re.findall(rf"Max frequency for clock .*{_SCK}.*: ([\d.]+) MHz", final))]
    # A controller reads MISO at SCK's rise.
    for edge, ns in re.findall(
        rf"Max delay (pos|neg)edge \S*{_SCK}.*-> <async> *: ([\d.]+)", final
    ):
        limits.append(1000 / (float(ns) + family.spi_pads_ns) / (1 if edge == "pos" else 2))
    sck = min(limits, default=math.inf)
    return math.inf if sck >= FASTEST_SCK_MHZ else sck * CYCLES_PER_SCK


def nextpnr(
    family: OpenFamily,
    folder: Path,
    arguments: list[str],
    log_name: str,
    unwanted: Event | None = None,
    title: str = "Placing and routing",
) -> str:
    """Setting `unwanted` stops it."""
    inputs = [*family.device_arguments(), *family.constraint_arguments(), "--json", NETLIST]
    with progress.task(title, 1) as advance:
        watch = _Watch(family, advance, unwanted or Event())
        return family.nextpnr.run([*inputs, *arguments], folder, log_name, watch)


def _placer(family: OpenFamily, folder: Path) -> str:
    """The static placer fills a chip further, in less time, for a faster clock. It is recent."""
    if not family.has_static_placer:
        return "heap"
    options = family.nextpnr.run(["--help"], folder, "options.log")
    (folder / "options.log").unlink()
    return "static" if re.search(r"available:[\w,\s]*static", options) else "heap"


def best_routing(
    folder: Path,
    family: OpenFamily,
    settings: DeviceSettings,
    planned_mhz: float,
    goal_mhz: float,
    asked: bool = True,
) -> tuple[Routing, list[str]]:
    """Tries seeds until one reaches the goal. Leaves the best in routed.*, and says what it did.

    The result is the same however many seeds run side by side, since they are judged in order.
    `asked`: the user needs this clock, so even a large design does not settle for less.
    """
    best, notes = None, []
    seeds = range(settings.router_seed, settings.router_seed + settings.router_tries)
    with closing(_Attempts(folder, family, planned_mhz)) as attempts:
        for index, seed in enumerate(seeds):
            # At first, one core is left for the check of the netlist.
            spare = _spare_routers(family) - (index == 0)
            try:
                output = attempts.output(seed, ahead=seeds[index + 1 :][: max(spare, 0)])
            except tools.ToolFailed as failure:
                # Another seed would take as long to time out.
                last = seed == seeds[-1] or "stopped after" in failure.complaint
                _check_worth_retrying(family, failure, last=last and best is None)
                notes.append(f"Seed {seed} did not route: {failure.complaint}")
                attempts.use_heap_placer()
            else:
                fmax = family.finish_routing(folder / f"attempt-{seed}.json", reported_mhz(output))
                fmax = min(fmax, mhz_for_spi(output, family))
                if best is None or fmax > best.fmax_mhz:
                    best = Routing(seed, output, fmax)
                    for attempt in folder.glob(f"attempt-{seed}.*"):
                        attempt.replace(attempt.with_stem("routed"))
                settles = not asked and resources(family, output).luts > _LARGE_LUTS
                if fmax >= goal_mhz * (_POOR_CLOCK if settles else 1):
                    break
                result = f"reached {fmax:.1f} MHz" if fmax else "broke hold time"
                notes.append(f"Seed {seed} {result}; the aim is {goal_mhz:.1f} MHz.")
            log.info("%s%s", notes[-1], " Trying another." * (seed != seeds[-1]))
    assert best is not None
    if notes:
        notes.append(f"Kept seed {best.seed}, at {best.fmax_mhz:.1f} MHz.")
        log.info(notes[-1])
    return best, notes


def _spare_routers(family: OpenFamily) -> int:
    """How many more than one this machine has the idle cores and the memory for."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    idle = (os.cpu_count() or 1) * (1 - psutil.cpu_percent(interval=0.1) / 100)
    each = max(_LEAST_ROUTER_BYTES, _ROUTER_BYTES_PER_LUT * family.board.chip.luts)
    return (
        min(usable or 1, round(idle), psutil.virtual_memory().available // each, _MOST_ROUTERS) - 1
    )


class _Attempts:
    """Routes seeds, some of them ahead of their turn. Each writes attempt-SEED.*."""

    def __init__(self, folder: Path, family: OpenFamily, planned_mhz: float) -> None:
        self._folder, self._family, self._planned_mhz = folder, family, planned_mhz
        self._placer = _placer(family, folder)
        self._pool = ThreadPoolExecutor(_MOST_ROUTERS)
        self._started: dict[int, Future[str]] = {}
        self._unwanted = Event()

    def output(self, seed: int, ahead: Sequence[int]) -> str:
        for other in (seed, *ahead):
            if other not in self._started:
                self._started[other] = self._pool.submit(copy_context().run, self._route, other)
        # It stays listed until it ends, so that an interruption stops it too.
        wait([self._started[seed]])
        return self._started.pop(seed).result()

    def use_heap_placer(self) -> None:
        if self._placer != "heap":
            self._stop()
            self._placer = "heap"

    def close(self) -> None:
        self._stop()
        self._pool.shutdown()
        for attempt in self._folder.glob("attempt-*"):
            attempt.unlink()

    def _stop(self) -> None:
        self._unwanted.set()
        wait(self._started.values())
        for seed in self._started:
            (self._folder / f"route-{seed}.log").unlink(missing_ok=True)
        self._started.clear()
        self._unwanted.clear()

    def _route(self, seed: int) -> str:
        suffixes = {"--write": ".json", **self._family.further_outputs}
        arguments = [
            *("--freq", f"{self._planned_mhz:.2f}", "--timing-allow-fail"),
            *("--placer", self._placer, "--seed", str(seed)),
            f"--placer-heap-cell-placement-timeout={_PLACER_IMPATIENCE}",
            *(f"{option}=attempt-{seed}{suffix}" for option, suffix in suffixes.items()),
        ]
        log_name, title = f"route-{seed}.log", f"Placing and routing, seed {seed}"
        return nextpnr(self._family, self._folder, arguments, log_name, self._unwanted, title)


def resources(family: OpenFamily, output: str) -> Resources:
    return family.resources({site: used for site, (used, _) in _sites(output).items()})


def _sites(output: str) -> dict[str, tuple[int, int]]:
    table = output.partition("Device utilisation")[2]
    rows = re.findall(r"^Info:\s+(\w+):\s+(\d+)/\s*(\d+)\s+\d+%", table, re.M)
    return {site: (int(used), int(available)) for site, used, available in rows}


def _shortages(output: str) -> list[str]:
    sites = _sites(output).items()
    return [f"{used:,} of {have:,} {site}" for site, (used, have) in sites if used > have]


def _check_worth_retrying(family: OpenFamily, failure: tools.ToolFailed, last: bool) -> None:
    board, sites = family.board, _sites(failure.output)
    if over := _shortages(failure.output):
        message = f"The design needs {' and '.join(over)} on {board.name}."
        raise Overflow(message, resources(family, failure.output))
    if _MISWIRED.search(failure.complaint):
        raise BadInput(f"Check the part and the pins of {board.name}. {failure}")
    if not sites or not _CROWDED.search(failure.complaint):
        raise failure
    if last:
        used = resources(family, failure.output)
        share = used.luts / board.chip.luts
        raise Overflow(
            f"At {share:.0%} of its logic, {board.name} is too crowded to place and route.", used
        )


class _Watch:
    """Shows a run's progress, and stops one that would never end."""

    def __init__(self, family: OpenFamily, advance: progress.Advance, unwanted: Event) -> None:
        self._unwanted = unwanted
        self._advance, self._done, self._started = advance, 0.0, time.monotonic()
        # On a congested design the router may never finish. This is many times what it should need.
        self._timeout = _LEAST_TIMEOUT + 0.05 * family.board.chip.luts

    def __call__(self, output: str) -> str:
        if self._unwanted.is_set():
            return "it is no longer needed"
        steps = output.count(" steplen=")
        done = max(self._done, _share_done(output, steps))
        self._advance(done - self._done)
        self._done = done
        if _shortages(output) or steps > _MOST_PLACER_STEPS:
            return "the placement does not settle"
        if time.monotonic() - self._started > self._timeout:
            return f"it was stopped after {self._timeout:.0f} s"
        return ""


def _share_done(output: str, placer_steps: int) -> float:
    if arcs := re.findall(r"\| +(\d+)\| +[\d.]+ +[\d.]+\|", output):
        return 1 - _ROUTING_SHARE * int(arcs[-1]) / max(*map(int, arcs), 1)
    if "simulated annealing" in output:
        return _SPREADING_SHARE
    return _SPREADING_SHARE * min(placer_steps / _USUAL_PLACER_STEPS, 1)
