"""Which designs deserve a trial. That follows from the forecasts, not from who finished first."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

Point = tuple[float, float]
"""Frames a second, and accuracy."""

_TRAINING_COST = 2
"""Of a network, in trials that only quantize one."""
_SAME_RATE = 1.1
"""Networks whose rates are closer than this factor tell the same story."""


@dataclass(frozen=True)
class Proposal:
    """A network that the estimator offers for a board."""

    recipe: str
    """As TOML."""
    macs: int
    frames_per_second: float


@dataclass(frozen=True)
class Design:
    """What one trial would build, and what is expected of it."""

    network: int
    board: str
    variant: str
    """Empty for the settings of a plain run."""
    settings: dict[str, Any]
    frames_per_second: float
    accuracy: float

    @property
    def point(self) -> Point:
        return self.frames_per_second, self.accuracy


def on_front(point: Point, points: Iterable[Point]) -> bool:
    """Whether no other point is as good in both, and better in one."""
    return not any(p != point and p[0] >= point[0] and p[1] >= point[1] for p in points)


def shortlist(by_board: Sequence[Sequence[Proposal]], count: int) -> list[Proposal]:
    """Each board's own choice first, and then networks that spread over its range of rates."""
    spread = [_spread(proposals) for proposals in by_board]
    in_turn = (proposal for row in zip_longest(*spread) for proposal in row if proposal)
    distinct: dict[str, Proposal] = {}
    for proposal in in_turn:
        distinct.setdefault(proposal.recipe, proposal)
    return list(distinct.values())[:count]


def _spread(proposals: Sequence[Proposal]) -> list[Proposal]:
    taken, left = list(proposals[:1]), list(proposals[1:])

    def distance(proposal: Proposal) -> float:
        return min(abs(math.log(proposal.frames_per_second / p.frames_per_second)) for p in taken)

    while left and distance(farthest := max(left, key=distance)) > math.log(_SAME_RATE):
        taken.append(farthest)
        left.remove(farthest)
    return taken + left


def choose(designs: Sequence[Design], first: Sequence[Design], count: int) -> list[Design]:
    """`first`, and then, board by board, whatever adds most to that board's front for its cost."""
    chosen = list(first[:count])
    left: dict[str, list[Design]] = {}
    for design in designs:
        if design not in chosen:
            left.setdefault(design.board, []).append(design)
    while len(chosen) < count and (boards := [board for board in left if left[board]]):
        board = min(boards, key=lambda board: sum(design.board == board for design in chosen))
        floor = _floor([design.point for design in designs if design.board == board])
        best = _most_useful(left[board], chosen, floor)
        left[board].remove(best)
        chosen.append(best)
    return chosen


def _most_useful(designs: list[Design], chosen: list[Design], floor: Point) -> Design:
    points = [design.point for design in chosen if design.board == designs[0].board]
    front = [point for point in points if on_front(point, points)]
    trained, before = {design.network for design in chosen}, hypervolume(front, floor)

    def worth(design: Design) -> tuple[float, float]:
        gain = hypervolume([*front, design.point], floor) - before
        # Of those that add nothing, the nearest to the front may yet surprise.
        rivals = [accuracy for rate, accuracy in front if rate >= design.frames_per_second]
        cost = 1 + _TRAINING_COST * (design.network not in trained)
        return round(gain / cost, 9), design.accuracy - max(rivals, default=0)

    return max(designs, key=worth)


def _floor(points: list[Point]) -> Point:
    """Half the slowest rate, and half as many errors again as the worst design makes."""
    rates, accuracies = zip(*points, strict=True)
    return min(rates) / 2, 1 - 1.5 * _error(min(accuracies))


def hypervolume(points: Iterable[Point], floor: Point) -> float:
    """The area that the points win over `floor`, in doublings of rate by halvings of error."""
    area, reached = 0.0, floor[1]
    for rate, accuracy in sorted(points, reverse=True):
        if rate > floor[0] and accuracy > reached:
            area += math.log2(rate / floor[0]) * math.log2(_error(reached) / _error(accuracy))
            reached = accuracy
    return area


def _error(accuracy: float) -> float:
    """A perfect score on a finite split is not infinitely good."""
    return 1.001 - accuracy
