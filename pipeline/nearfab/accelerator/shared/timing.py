"""When each pass is loaded and run, and which passes stay in the on-chip RAM."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from nearfab.accelerator.parts.arithmetic import levels
from nearfab.accelerator.parts.dsps import WIDE_LATENCY
from nearfab.accelerator.shared.passes import Pass, finish_cycles
from nearfab.accelerator.shared.program import Runs
from nearfab.accelerator.shared.spec import SLOTS, EngineSpec, Mode
from nearfab.core.ports import ProgramPorts

_HANDOVER_CYCLES = 4
"""From one side's last step until the other has seen it, and can take its own."""


@dataclass(frozen=True)
class Work:
    """A pass's cycles, by what the array does in them."""

    steps: int
    """Rows with weights."""
    spacing: int
    """Rows of zeros, which wait for the finisher, and cycles in which pixels or logits move."""
    writes: int
    starting: int
    draining: int

    @property
    def cycles(self) -> int:
        return self.steps + self.spacing + self.writes + self.starting + self.draining


@dataclass
class Timeline:
    latency: int = 0
    interval: int = 0
    waits: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    """Cycles for which each layer waits for its weights, with frames back to back."""


def work_of(spec: EngineSpec, each: Pass, runs: Runs) -> Work:
    starting = spec.descriptor_words + spec.table_latency + 3
    to_values = spec.tap_ram.latency + spec.map_latency + 2
    if each.mode == Mode.RECEIVE:
        in_word = spec.lanes // spec.received_values
        return Work(0, each.positions * in_word, 0, starting - 1, 3)
    if each.mode == Mode.SEND:
        return Work(0, each.positions * (len(each.rows) + to_values + 1), 0, starting, 2)
    draining = to_values + _array_cycles(spec) + 3
    if each.rows.ends.any():
        rounding = spec.widths.shift_bits // 2 + spec.widths.rounds_to_even + spec.lookup_cycles + 7
        draining += finish_cycles(spec, each.wide, each.scale) + rounding
    # The last positions are written once no more rows are being read.
    writers = max(each.positions - (draining - spec.finish_steps) // len(each.rows) - 1, 0)
    steps = runs.weighted_rows * each.positions
    spacing = len(each.rows) * each.positions - steps
    writes = writers * each.words * (spec.maps_in_spram and bool(each.rows.ends.any()))
    return Work(steps, spacing, writes, starting, draining)


def _array_cycles(spec: EngineSpec) -> int:
    in_dsps = (2 if spec.fabric.dual_multiplier else WIDE_LATENCY) + levels(spec.lanes)
    in_logic = 1 + levels(spec.lanes * spec.widths.weight_bits // 2 + 1)
    return max(in_dsps * (spec.dsp_units > 0), in_logic * (spec.dsp_units < spec.units))


def timed(
    spec: EngineSpec,
    passes: Sequence[Pass],
    runs: Sequence[Runs],
    work: Sequence[Work],
    memories: ProgramPorts | None,
) -> tuple[list[bool], Timeline]:
    """Which passes are streamed, and the time that a frame then takes."""
    streamed, pace, prefetch = [False] * len(passes), 0.0, 0
    if memories and sum(run.words for run in runs) > memories.resident_words:
        pace, prefetch = memories.cycles_per_word, memories.prefetch_words
        room = memories.resident_words
        streamed = _streamed(passes, runs, work, room, pace) if room else [True] * len(passes)
    paces = [pace * each for each in streamed]
    return streamed, _timeline(spec, passes, runs, work, paces, prefetch)


def _streamed(
    passes: Sequence[Pass], runs: Sequence[Runs], work: Sequence[Work], room: int, pace: float
) -> list[bool]:
    """`room` words are resident. They go where streaming would outlast the work, spread evenly
    over a layer, so that its streamed passes arrive while its resident ones run."""
    words: dict[str, int] = defaultdict(int)
    hidden: dict[str, float] = defaultdict(float)
    for each, run, cycles in zip(passes, runs, work, strict=True):
        words[each.layer] += run.words
        hidden[each.layer] += cycles.cycles / pace
    room -= runs[-1].words + 1
    exposed = {name: max(words[name] - hidden[name], 0) for name in words}
    needed, rest = sum(exposed.values()), sum(words.values()) - sum(exposed.values())
    first, second = min(room / max(needed, 1), 1), min(max(room - needed, 0) / max(rest, 1), 1)
    streamed, owed = [], 0.0
    for each, run in zip(passes[:-1], runs, strict=False):
        share = exposed[each.layer] / words[each.layer]
        owed += run.words * (share * first + (1 - share) * second)
        stays = run.words <= min(owed + run.words / 2, room)
        owed, room = owed - run.words * stays, room - run.words * stays
        streamed.append(not stays)
    return [*streamed, False]


def _timeline(
    spec: EngineSpec,
    passes: Sequence[Pass],
    runs: Sequence[Runs],
    work: Sequence[Work],
    paces: Sequence[float],
    prefetch: int,
) -> Timeline:
    """Follows two frames from a reset. `paces` has each pass's cycles for a word; 0 if resident."""
    found = Timeline()
    loaded = supplied = done = 0.0
    rows = 0
    # Of the passes that hold cache rows or slots: the first row, and when they are given back.
    held: deque[tuple[int, float]] = deque()
    slots: deque[float] = deque([0.0] * (SLOTS - 2), SLOTS - 2)
    for frame in range(2):
        before, first_pixel = done, 0.0
        for each, run, cycles, pace in zip(passes, runs, work, paces, strict=True):
            rows += len(each.rows)
            # Each is a time, and the share of the pass that cannot be loaded before it.
            barriers = [(max(loaded, slots[0]), 1.0)]
            while held and (over := rows - held[0][0] - spec.pass_rows) > 0:
                barriers.append((held.popleft()[1], min(over / max(len(each.rows), 1), 1)))
            lookups = done + _HANDOVER_CYCLES if run.late_words else 0
            if pace:
                supplied = max(
                    supplied + run.words * pace,
                    lookups + (run.late_words - prefetch) * pace,
                    *(time + (share * run.words - prefetch) * pace for time, share in barriers),
                )
            loaded = max(supplied, *(time + share * run.cycles for time, share in barriers))
            loaded = max(loaded, lookups + run.late_words)
            start = max(done, loaded + _HANDOVER_CYCLES)
            found.waits[each.layer] += round(start - done) * frame
            done = start + cycles.cycles
            held.append((rows - len(each.rows), done - cycles.draining + _HANDOVER_CYCLES))
            slots.append(done + _HANDOVER_CYCLES)
            if each.mode == Mode.RECEIVE:
                first_pixel = start + cycles.starting
        found.latency = found.latency or round(done - first_pixel) - _HANDOVER_CYCLES
        found.interval = round(done - before)
    return found
