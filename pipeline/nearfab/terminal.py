"""What the user sees: messages, progress and the closing table. Plain lines when piped."""

import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nearfab.core.progress import Advance, shown_on
from nearfab.report import figures
from nearfab.report.figures import Report

PLAIN_SECONDS = 20
"""The least time between two progress lines, where there is no bar to redraw."""
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """`nearfab run | head` should finish the run, where Rich would exit."""
        self.quiet = True


def console_on(stream: TextIO) -> Console:
    size = None
    with suppress(OSError, ValueError):
        size = os.get_terminal_size(stream.fileno())
    # Tables in a pipe keep each row on one line.
    width = size.columns or None if size else 200
    return _Console(file=stream, width=width, markup=False, highlight=False, force_jupyter=False)


def printable(text: object) -> Text:
    """Class and file names are the user's data, and must not steer the terminal."""
    return Text(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text)))


class _Pace:
    """When a task will end. A small first step is mostly start-up, so it is not extrapolated."""

    def __init__(self, total: float) -> None:
        self.total, self.done, self.note = total, 0.0, ""
        self.since, self.end = (time.monotonic(), 0.0), 0.0

    def advance(self, steps: float, note: str) -> None:
        now, is_first = time.monotonic(), not self.done
        self.done, self.note = self.done + steps, note
        if is_first and self.done < self.total / 5:
            self.since = now, self.done
        elif self.done > self.since[1]:
            pace = (now - self.since[0]) / (self.done - self.since[1])
            self.end = now + pace * (self.total - self.done)

    def __str__(self) -> str:
        left = round(self.end - time.monotonic())
        return f"about {timedelta(seconds=left)} left  " * (left > 0) + self.note


class _NoteColumn(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        return printable(task.fields["pace"])


class Terminal(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__(logging.INFO)
        self.console = console
        self.bars = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TimeElapsedColumn(),
            _NoteColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = printable("Warning: " * warning + record.getMessage())
        text.highlight_regex(r"(?<=: )passed\b", "green")
        self.console.print(text, style="yellow" if warning else None, soft_wrap=True)

    @contextmanager
    def task(self, title: str, total: float) -> Iterator[Advance]:
        started = shown = time.monotonic()
        pace = _Pace(total)
        bar = self.bars.add_task(title, total=total or None, pace=pace)

        def advance(steps: float = 1, note: str = "") -> None:
            nonlocal shown
            pace.advance(steps, note)
            self.bars.update(bar, completed=pace.done)
            is_due = time.monotonic() - shown >= PLAIN_SECONDS
            if is_due and pace.done < total and not self.console.is_interactive:
                shown = time.monotonic()
                spent = timedelta(seconds=round(shown - started))
                line = f"  {title}: {pace.done / total:.0%} in {spent}  {pace}"
                self.console.print(printable(line.rstrip()))

        try:
            yield advance
        finally:
            self.bars.remove_task(bar)


@contextmanager
def watching(stream: TextIO | None = None, quiet: bool = False) -> Iterator[None]:
    """Show nearfab's messages and progress on `stream`, even while its descriptor is captured."""
    stream = stream or sys.stdout
    logger = logging.getLogger("nearfab")
    with ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        stack.callback(setattr, logger, "propagate", logger.propagate)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        if not quiet:
            terminal = Terminal(console_on(_own_descriptor(stream, stack)))
            logger.addHandler(terminal)
            stack.callback(logger.removeHandler, terminal)
            stack.enter_context(shown_on(terminal.task))
            if terminal.console.is_interactive:
                stack.enter_context(terminal.bars)
        yield


def _own_descriptor(stream: TextIO, stack: ExitStack) -> TextIO:
    try:
        if stream.fileno() not in (1, 2):
            return stream
    except OSError:
        return stream
    stream.flush()
    copy = os.fdopen(os.dup(stream.fileno()), "w", encoding=stream.encoding, errors="replace")
    stack.enter_context(suppress(BrokenPipeError))
    return stack.enter_context(copy)


def show_table(headings: Sequence[str], rows: Sequence[Sequence[object]], right: int = 0) -> None:
    """The last `right` columns hold numbers."""
    console = console_on(sys.stdout)
    table = Table(box=box.SIMPLE_HEAD if console.is_terminal else None, pad_edge=False)
    for index, heading in enumerate(headings):
        numeric = index >= len(headings) - right
        table.add_column(
            printable(heading), justify="right" if numeric else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table)


def show_summary(report: Report, files: dict[str, Path | None]) -> None:
    notes = {"estimate": " (nearest neighbour)"}
    if report.get("device", {}).get("simulated"):
        notes["device-test"] = " (simulated)"
    columns: dict[str, Callable[[dict[str, Any]], str]] = {
        "Accuracy": lambda stage: cell(figures.shown_accuracy(stage), ".2%"),
        "Balanced": lambda stage: cell(figures.shown_accuracy(stage, "balanced_accuracy"), ".2%"),
        "Agreement": figures.agreement,
        "Images": lambda stage: cell(stage.get("images"), ","),
        "Seconds": lambda stage: cell(stage.get("seconds"), ".0f"),
    }
    if not figures.has_uneven_classes(report):
        del columns["Balanced"]
    rows = [
        [
            name + notes.get(name, ""),
            "passed" if stage["passed"] else "FAILED",
            *(shown(stage) for shown in columns.values()),
        ]
        for name, stage in report["stages"].items()
    ]
    console = console_on(sys.stdout)
    console.print()
    show_table(["Stage", "Gate", *columns], rows, len(columns))
    for name, text in (*_headlines(report), *files.items()):
        if text:
            console.print(printable(f"{name:11}{text}"), soft_wrap=True)


def show_sweep(sweep: dict[str, Any], page: Path) -> None:
    rows = [
        [
            *(trial["folder"], trial["board"], trial["style"], "yes" * trial["on_front"]),
            *(f"{trial[name]:.2%}" for name in ("validation_accuracy", "accuracy")),
            figures.significant(trial["frames_per_second"]),
            f"{trial['luts']:,}",
        ]
        for trial in sweep["trials"]
    ]
    console = console_on(sys.stdout)
    console.print()
    numbers = ["Validation", "Test", "Frames/s (planned)", "LUTs"]
    show_table(["Trial", "Board", "Style", "On the front", *numbers], rows, len(numbers))
    if sweep["failed"]:
        console.print(f"Failed     {len(sweep['failed'])}; the page says why")
    console.print(printable(f"Page       {page.resolve()}"), soft_wrap=True)
    next_step = f"nearfab run --out {shlex.quote(str(page.parent))}/TRIAL"
    console.print(printable(f"Next       {next_step}"), soft_wrap=True)


def cell(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _headlines(report: Report) -> Iterator[tuple[str, str]]:
    network, firmware, device = (report.get(name, {}) for name in ("network", "firmware", "device"))
    if left_out := report.get("data", {}).get("left_out_of_test"):
        yield "Data", f"{left_out:,} copies of other splits' images are left out of the test split"
    sizes = {"weights": "weights", "macs": "MACs", "weight_bytes": "bytes of weights"}
    yield "Network", _counts(network, sizes)
    groups = report.get("certainty", {}).get("sure", {})
    titles = {"right": "right answers", "wrong": "wrong ones", "unknown": "unknown images"}
    shares = (
        f"{group['sure'] / group['images']:.1%} of {title}"
        for name, title in titles.items()
        if (group := groups.get(name)) and group["images"]
    )
    yield "Sure", ", ".join(shares)
    chip = _counts(firmware, {"luts": "LUTs", "dsps": "DSPs", "brams": "block RAMs"})
    planned = "" if firmware.get("clock_mhz") else " (planned)"
    if clock := figures.clock_mhz(firmware):
        chip += f", {clock:.4g} MHz"
    if style := firmware.get("style"):
        chip = f"{style} core, {chip}"
    yield "Board", firmware.get("board", "") + f": {chip}{planned}" * bool(chip)
    if core := figures.core_rate(firmware):
        link = "not measured until device-test"
        if rate := device.get("link_frames_per_second"):
            link = f"{figures.significant(rate)} frames/s" + " (simulated)" * device["simulated"]
        how = "" if device.get("simulated") is False and rate else " (simulated)"
        yield "Speed", f"core {figures.significant(core)} frames/s{how}; link {link}"
        if latency := firmware.get("latency_ms"):
            yield "Latency", f"{figures.significant(latency)} ms{how}"


def _counts(section: dict[str, Any], units: dict[str, str]) -> str:
    return ", ".join(f"{section[name]:,} {unit}" for name, unit in units.items() if name in section)
