"""A schedule as the list of passes that the engine runs for each frame."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nearfab.accelerator.shared.lookups import with_slots
from nearfab.accelerator.shared.padding import Padding
from nearfab.accelerator.shared.passes import Pass, Walk, zero_rows
from nearfab.accelerator.shared.regions import Region
from nearfab.accelerator.shared.schedule import Schedule
from nearfab.accelerator.shared.spec import EngineSpec, Mode
from nearfab.accelerator.shared.tiling import tiled
from nearfab.core.network import INPUT


def passes(spec: EngineSpec, schedule: Schedule, pace: float = 0) -> list[Pass]:
    """`pace` has the cycles for a word of the program, if most of it will be streamed."""
    image, padding = schedule.image, Padding(spec, schedule.words)
    found = [*padding.around(image, INPUT), _receive(spec, image)]
    padding.overwrite(image, image.inside)
    # Regions that still lack their padding, and the layer that wrote each.
    unpadded: dict[Region, str] = {}
    for task in schedule.tasks:
        for source in task.sources:
            if layer := unpadded.pop(source, None):
                found += padding.around(source, layer)
        unpadded[task.output] = task.operation.layer
        padding.overwrite(task.output, task.rows)
        found += tiled(spec, task, pace)
    last = schedule.tasks[-1]
    found += _send(spec, last.output, last.operation.layer)
    return [*with_slots(spec, found[:-1]), replace(found[-1], ends_frame=True)]


def _receive(spec: EngineSpec, image: Region) -> Pass:
    return Pass(
        INPUT,
        zero_rows(spec, 0),
        Mode.RECEIVE,
        columns=image.used_words,
        lines=len(image.inside),
        writes=Walk(image.address(0), 1, image.row_words),
    )


def _send(spec: EngineSpec, logits: Region, layer: str) -> Iterator[Pass]:
    """A pass for each word's lanes. Its rows read that word of every piece."""
    rows, columns, channels = logits.map.shape
    pieces = spec.widths.pieces
    for pixel, channel in itertools.product(range(rows * columns), range(0, channels, spec.lanes)):
        tile, word = divmod(channel // spec.lanes, spec.tile_words)
        first = logits.base + pixel * logits.pitch // spec.lanes + word
        addresses = first + (tile * pieces + np.arange(pieces)) * spec.tile_words
        count = min(spec.lanes, channels - channel)
        yield Pass(layer, zero_rows(spec, pieces, addresses), Mode.SEND, count)
