"""The engine writes whole words, and a gate's lanes must match its map's. Where channels do not
fall that way, they are moved by an operation of their own."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nearfab.accelerator.shared.operations import Map, Operation
from nearfab.accelerator.shared.spec import EngineSpec


def aligned(spec: EngineSpec, work: list[Operation]) -> list[Operation]:
    writers: dict[str, list[Operation]] = defaultdict(list)
    for each in work:
        writers[each.output.name].append(each)
    return [
        found
        for each in work
        for moved in _in_whole_words(spec, each, writers[each.output.name])
        for found in _with_wide_gate(spec, moved)
    ]


def _in_whole_words(
    spec: EngineSpec, operation: Operation, writers: list[Operation]
) -> Iterator[Operation]:
    """Two writers must not share a word, and nor must two pixels with different divisors."""
    output, lanes = operation.output, spec.lanes
    pixels_share = operation.skips_padding and spec.pitch(output.shape[2]) < lanes
    if not (pixels_share or any(each.first_channel % lanes for each in writers)):
        yield operation
        return
    channels: list[int] = []
    firsts, width = {}, 0
    for each in sorted(writers, key=lambda each: each.first_channel):
        firsts[each] = width
        channels += range(width, width + each.units)
        width += -(-each.units // lanes) * lanes
    spread = replace(output, name=f"{output.name}__spread", shape=(*output.shape[:2], width))
    yield replace(operation, output=spread, first_channel=firsts[operation])
    if operation is writers[-1]:
        yield _gather(operation.layer, spread, output, channels)


def _with_wide_gate(spec: EngineSpec, operation: Operation) -> Iterator[Operation]:
    """Where a word holds several pixels, a gate that stays is repeated for each of them."""
    if operation.gate_stays and (pitch := spec.pitch(operation.units)) < spec.lanes:
        source, gate = operation.sources
        wide = replace(gate, name=f"{operation.layer}__gate", shape=(1, 1, spec.lanes))
        channels = np.minimum(np.arange(spec.lanes) % pitch, operation.units - 1)
        yield _gather(operation.layer, gate, wide, channels)
        operation = replace(operation, sources=(source, wide))
    yield operation


def _gather(layer: str, source: Map, output: Map, channels: ArrayLike) -> Operation:
    weights = (np.arange(source.shape[2])[:, None] == channels).astype(np.int64)
    zeros = np.zeros(output.shape[2], np.int64)
    return Operation(layer, (source,), output, output.span, (weights[None, None],), zeros, zeros)
