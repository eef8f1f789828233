"""Every layout of convs, pools and head that suits a survey, with the widths left open."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Literal

from nearfab.core.neighbours import reduction
from nearfab.core.network import Pair, Shape
from nearfab.core.recipe import Conv, Pool
from nearfab.estimate.survey import Survey, pool_size

_MOST_HEAD_POSITIONS, _LONGEST_STRIDE = 16, 4
_FEW_IMAGES, _POSITION_MATTERS = 5_000, 0.1
_PLAIN_MARK = 0.2
_LEAST_POOLED_POSITIONS = 16
"""A global pool over fewer leaves each unit tied to a place in the image."""

Head = Literal["flat", "pooled", "global"]
PoolKind = Literal["max", "average"]
Block = Literal["plain", "strided", "separable", "residual"]
"""Convs and max-pools; convs that stride instead; depthwise and 1x1 pairs after the first conv;
and plain convs with a skip around each that keeps its map's shape."""


@dataclass(frozen=True)
class Skeleton:
    steps: tuple[Conv | Pool, ...]
    levels: tuple[int, ...]
    """For each conv."""
    positions: tuple[int, ...]
    """Of each conv's output, and then of the classifier's input."""
    head: Head
    dropped: float
    """The share of a side that the pools leave out, since they skip an odd row or column."""
    block: Block = "plain"

    @property
    def skips(self) -> list[int]:
        """The convs, by number, that have a skip around them."""
        levels, padded = self.levels, [conv.padding == "same" for conv in self.convs]
        keeps = (at for at in range(1, len(levels)) if levels[at] == levels[at - 1] and padded[at])
        return list(keeps) if self.block == "residual" else []

    @property
    def convs(self) -> list[Conv]:
        return [step for step in self.steps if isinstance(step, Conv)]


def global_pool(shape: Shape, survey: Survey, images: int) -> PoolKind | None:
    """The global pool that the network must end in, if the evidence calls for one."""
    if survey.sees_a_mark:
        return "max"
    # A classifier that sees positions learns those of a few photos by heart.
    scenes = survey.is_hard and survey.position_matters < _POSITION_MATTERS
    return "average" if scenes and images <= _FEW_IMAGES and min(shape[:2]) >= 16 else None


def skeletons(
    shape: Shape, survey: Survey, pool: PoolKind | None = None, block: Block = "plain"
) -> Iterator[Skeleton]:
    if pool == "max" and survey.difficulty < _PLAIN_MARK:
        yield _mark_detector(shape)
        return
    surveyed = len(survey.levels)
    heads: tuple[Head, ...] = ("global",) if pool else ("flat", "pooled", "global")
    # Extra convs are cheapest on the smallest map that still has room for them.
    order = [surveyed - 1, *reversed(range(1, surveyed - 1)), surveyed - 1, surveyed, 0]
    for levels in range(max(surveyed - 1, 1), surveyed + 2):
        extras = [level for level in order if level < levels]
        for count, leading, trailing, head in itertools.product(
            range(len(extras) + 1), range(4), range(3), heads
        ):
            convs = sorted([*range(levels), *extras[:count]])
            padded = [leading <= at < len(convs) - trailing for at in range(len(convs))]
            skeleton = _lay_out(shape, survey, convs, padded, head, pool, block)
            if skeleton and (block != "residual" or skeleton.skips):
                yield skeleton


def _mark_detector(shape: Shape) -> Skeleton:
    """Units that see little more than the mark, at full size, cannot learn backgrounds by heart."""
    conv, pool = Conv(), Pool()
    first = conv.window(shape).positions(*shape[:2])
    second = conv.window(shape).positions(*pool.window(shape).positions(*first))
    steps = conv, pool, conv, Pool(size="global")
    return Skeleton(steps, (0, 1), (math.prod(first), math.prod(second), 1), "global", 0)


def _lay_out(
    shape: Shape,
    survey: Survey,
    levels: list[int],
    padded: list[bool],
    head: Head,
    pool: PoolKind | None,
    block: Block,
) -> Skeleton | None:
    """None if the maps run out, or leave too many positions for the classifier."""
    steps: list[Conv | Pool] = []
    positions: list[int] = []
    size, read, dropped = shape[:2], shape[:2], 0.0

    def add(step: Conv | Pool) -> None:
        nonlocal size, dropped
        window = step.window((*size, 1))
        if isinstance(step, Pool):
            dropped += fmean(side % by / side for side, by in zip(size, window.kernel, strict=True))
        size = window.positions(*size)
        steps.append(step)

    # On a large image, the first conv strides over the blocks that the survey averaged.
    stride = averaged = reduction(shape)
    if max(averaged) > _LONGEST_STRIDE:
        rows, columns = (1 << max(side.bit_length() - 2, 0) for side in averaged)
        add(Pool(kind="average", size=(rows, columns)))
        stride = averaged[0] // rows, averaged[1] // columns
    for at, (level, same) in enumerate(zip(levels, padded, strict=True)):
        if at and level > levels[at - 1]:
            if max(size) < 6:
                return None
            last = steps[-1]
            if block == "strided" and last.stride == (1, 1):
                # The conv before computes only the positions that a pool would have left.
                by, size = pool_size(size), read
                del steps[-1], positions[-1]
                add(last.model_copy(update={"stride": by}))
                positions.append(math.prod(size))
            else:
                add(Pool(size=pool_size(size)))
        read = size
        mask = survey.levels[min(level, len(survey.levels) - 1)].mask
        add(_conv(mask, (1, 1) if at else stride, same, size))
        positions.append(math.prod(size))
    if head != "flat" and pool_size(size) == (1, 1):
        return None
    # With fewer convs, no unit sees enough of the image to make up for the lost positions.
    if head == "global" and len(levels) < 3:
        return None
    if head == "pooled":
        add(Pool(size=pool_size(size)))
    elif pool:
        if math.prod(size) < _LEAST_POOLED_POSITIONS:
            return None
        add(Pool(size="global", kind=pool))
    elif head == "global":
        # Only a power of two divides for free.
        add(Pool(size="global", kind="average" if math.prod(size).bit_count() == 1 else "max"))
    if math.prod(size) > _MOST_HEAD_POSITIONS:
        return None
    return Skeleton(
        tuple(steps), tuple(levels), (*positions, math.prod(size)), head, dropped, block
    )


@cache
def _conv(mask: Pair, stride: Pair, same: bool, size: Pair) -> Conv:
    rows, columns = (min((mask[i] - 1) * stride[i] + 1, size[i]) for i in (0, 1))
    # On the smallest maps, padding would be most of what a kernel sees.
    padded = same and max(size) > 3
    return Conv(kernel=(rows, columns), stride=stride, padding="same" if padded else "valid")
