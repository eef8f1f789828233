"""In which order the maps' rows are made, and where they lie."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from nearfab.accelerator.shared.alignment import aligned
from nearfab.accelerator.shared.bands import Banding, Segment, rows_needed
from nearfab.accelerator.shared.operations import Map, Operation
from nearfab.accelerator.shared.placement import place
from nearfab.accelerator.shared.regions import Layout, Region, Task
from nearfab.accelerator.shared.spec import EngineSpec
from nearfab.core.errors import DoesNotFit

_MOST_TRIES = 12


@dataclass(frozen=True)
class Schedule:
    image: Region
    tasks: list[Task]
    words: int


def find_schedule(spec: EngineSpec, image: Map, work: list[Operation], room: int) -> Schedule:
    """The one that does the least work twice, of those whose maps fit in `room` words."""
    work = aligned(spec, work)
    layout = Layout(spec, image, work)
    size = spec.lanes * spec.widths.value_bits // 8
    there_is = f"there is room for {max(room, 0) * size:,}"
    if (words := layout.region(image).words) > room:
        raise DoesNotFit(f"Its image takes {words * size:,} bytes, and {there_is}")
    banding, least = Banding(layout, work), math.inf
    for segments in itertools.islice(banding.options(room), _MOST_TRIES):
        schedule = _schedule(layout, work, segments, room)
        if schedule.words <= room:
            return schedule
        least = min(least, schedule.words)
    least = banding.least_words() if least == math.inf else least
    raise DoesNotFit(f"Even band by band its maps take {least * size:,} bytes, and {there_is}")


def _schedule(
    layout: Layout, work: list[Operation], segments: list[Segment], room: int
) -> Schedule:
    image, tasks = layout.region(layout.image), []
    whole = {layout.image.name: image}
    for segment in segments:
        part = work[segment.start : segment.stop]
        last = part[-1].output
        whole.setdefault(last.name, layout.region(last))
        for band in range(segment.bands):
            needed = rows_needed(part, band, segment.bands)
            inner = (each.output for each in part if each.output.name != last.name)
            regions = whole | {each.name: layout.region(each, needed[each.name]) for each in inner}
            for each in part:
                output = regions[each.output.name]
                rows = needed[last.name] if output is whole[last.name] else output.inside
                sources = tuple(regions[source.name] for source in each.sources)
                tasks.append(Task(each, sources, output, rows))
    return Schedule(image, tasks, place(image, tasks, room))
