"""Placement and routing with nextpnr, and what its log tells."""

import logging
import re
import time
from dataclasses import dataclass
from pathlib import Path

from nearfab.core import progress
from nearfab.core.errors import BadInput, DoesNotFit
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
    return min(map(float, re.findall(r"Max frequency for clock .*: ([\d.]+) MHz", final)))


def nextpnr(family: OpenFamily, folder: Path, arguments: list[str], log_name: str) -> str:
    inputs = [*family.device_arguments(), *family.constraint_arguments(), "--json", NETLIST]
    with progress.task("Placing and routing", 1) as advance:
        return family.nextpnr.run([*inputs, *arguments], folder, log_name, _Watch(family, advance))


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

    `asked`: the user needs this clock, so even a large design does not settle for less.
    """
    best, notes = None, []
    suffixes = {"--write": ".json", **family.further_outputs}
    outputs = [f"{option}=attempt{suffix}" for option, suffix in suffixes.items()]
    aim = ["--freq", f"{planned_mhz:.2f}", "--timing-allow-fail"]
    aim.append(f"--placer-heap-cell-placement-timeout={_PLACER_IMPATIENCE}")
    seeds = range(settings.router_seed, settings.router_seed + settings.router_tries)
    placer = _placer(family, folder)
    for seed in seeds:
        arguments = [*aim, "--placer", placer, "--seed", str(seed), *outputs]
        try:
            output = nextpnr(family, folder, arguments, f"route-{seed}.log")
        except tools.ToolFailed as failure:
            # Another seed would take as long to time out.
            last = seed == seeds[-1] or "stopped after" in failure.complaint
            _check_worth_retrying(family, failure, last=last and best is None)
            notes.append(f"Seed {seed} did not route: {failure.complaint}")
            placer = "heap"
        else:
            fmax = family.safe_mhz(folder / "attempt.json", reported_mhz(output))
            routing = Routing(seed, output, fmax)
            if best is None or fmax > best.fmax_mhz:
                best = routing
                for attempt in folder.glob("attempt.*"):
                    attempt.replace(attempt.with_stem("routed"))
            settles = not asked and resources(family, routing.log).luts > _LARGE_LUTS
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

    def __init__(self, family: OpenFamily, advance: progress.Advance) -> None:
        self._advance, self._done, self._started = advance, 0.0, time.monotonic()
        # On a congested design the router may never finish. This is many times what it should need.
        self._timeout = _LEAST_TIMEOUT + 0.05 * family.board.chip.luts

    def __call__(self, output: str) -> str:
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
