"""What a design may cost, as the firmware planner judges it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nearfab.accelerator.plan import Plan
from nearfab.accelerator.planner import find_plan, most_macs_per_second, most_weight_bits
from nearfab.accelerator.sketch import sketch
from nearfab.core.chip import Chip
from nearfab.core.errors import DoesNotFit
from nearfab.core.network import Network, Shape
from nearfab.core.recipe import Recipe
from nearfab.core.settings import Settings
from nearfab.core.settings.estimate import EstimateSettings
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.estimate.capacity import pace
from nearfab.estimate.rule import Array
from nearfab.estimate.space import Space

_ACTIVATION_BITS = 6
_STEP = 1.04
"""Capacities closer than this give the same accuracy."""
_WEIGHT_PRICES = (30, 100, 10, 300)
"""In MACs: a weight takes memory on the chip, and training images to pin it down."""


@dataclass(frozen=True)
class Budget:
    chip: Chip
    weight_bits: int
    frames_per_second: float = 0
    weights: float = math.inf
    macs: float = math.inf
    activation_bits: int = _ACTIVATION_BITS
    firmware: FirmwareSettings | None = None
    """Limits on the hardware, without a rate."""

    @property
    def most_weights(self) -> float:
        """A first cut. Only a streaming core must hold every weight on the chip."""
        on_chip = self.firmware is not None and self.firmware.style == "streaming"
        room = most_weight_bits(self.chip) / self.weight_bits if on_chip else math.inf
        return min(self.weights, room)

    def plan(self, network: Network) -> Plan:
        """The fastest firmware for an untrained network. Raises DoesNotFit."""
        typical = sketch(network, self.weight_bits, self.activation_bits)
        return find_plan(typical, self.chip, self.firmware)

    @property
    def is_given(self) -> bool:
        """Whether anyone set a limit."""
        return bool(self.frames_per_second) or min(self.weights, self.macs) < math.inf

    def allows(self, candidate: "Candidate") -> bool:
        return (
            candidate.plan is not None
            and candidate.plan.frames_per_second >= self.frames_per_second
            and candidate.network.weight_count <= self.weights
            and candidate.network.macs <= self.macs
        )


def budget_of(settings: EstimateSettings, chip: Chip) -> Budget:
    """The limits that the user set."""
    return Budget(
        chip,
        settings.weight_bits,
        settings.frames_per_second or 0,
        settings.max_weights or math.inf,
        settings.max_macs or math.inf,
    )


def goals_of(settings: Settings, chip: Chip) -> Budget | None:
    """What the quantize and firmware settings ask of a network, if anything."""
    quantize, firmware, usual = settings.quantize, settings.firmware, FirmwareSettings()
    bits = quantize.weight_bits or settings.estimate.weight_bits
    others = ("frames_per_second", "plan", "c_images", "rtl_images")
    limits = firmware.model_copy(update={name: getattr(usual, name) for name in others})
    goals = Budget(
        chip,
        bits,
        firmware.frames_per_second or 0,
        8 * (quantize.max_weight_bytes or math.inf) / bits,
        activation_bits=quantize.activation_bits or _ACTIVATION_BITS,
        firmware=None if limits.model_dump() == usual.model_dump() else limits,
    )
    return None if goals == Budget(chip, settings.estimate.weight_bits) else goals


def usual_rate(shape: Shape, chip: Chip) -> float:
    """Frames/s where nobody set a limit on work: 1,000 at 28x28, and less for more pixels."""
    return min(1000 * pace(shape), chip.clock_mhz * 1e6 / (shape[0] * shape[1]) / 4)


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    network: Network
    plan: Plan | None
    """None if it does not fit the chip."""
    reason: str = ""
    capacity: float = 0
    pilots: tuple[tuple[int, float], ...] = ()
    """The MACs and validation accuracy of the short trainings that checked its size."""


class Chooser:
    """Finds designs that keep a budget, with few calls to the planner.

    At a price for weights, the designs that no cheaper one matches form a ladder, which can be
    bisected. Which price suits depends on whether memory or multipliers run out first.
    """

    def __init__(self, space: Space, shape: Shape, classes: int, budget: Budget) -> None:
        self._space, self._shape, self._classes, self._budget = space, shape, classes, budget
        self._tried: dict[int, Candidate] = {}

    def cheapest(self, capacity: float, rate: float) -> Candidate | None:
        """The cheapest design with at least `capacity` that reaches `rate`."""
        for ladder in self._ladders(rate):
            for index in ladder[self._space.capacity[ladder] >= capacity][:1]:
                if found := self._at_rate(index, rate):
                    return found
        return None

    def largest(self, limit: float, rate: float, best: Candidate | None = None) -> Candidate | None:
        """The design with the most capacity that reaches `rate`, or else the `best` known.

        More than `limit` is no use.
        """
        for rungs in self._ladders(rate):
            steps = np.log(self._space.capacity[rungs]) // math.log(_STEP)
            ladder = rungs[np.diff(steps, append=np.inf) > 0]
            capacities = self._space.capacity[ladder]
            low = int(capacities.searchsorted(best.capacity * _STEP)) if best else 0
            high = min(int(capacities.searchsorted(limit)) + 1, len(ladder))
            # The top of the first ladder often fits, and the others seldom gain much.
            probe, stride = (low, 1) if best else (high - 1, len(ladder))
            while low < high:
                if found := self._at_rate(ladder[probe], rate):
                    best, low, stride = found, probe + 1, 2 * stride
                else:
                    high = probe
                probe = min((low + high) // 2, low + stride)
        return best

    def _ladders(self, rate: float) -> Iterator[Array]:
        space, budget, chip = self._space, self._budget, self._budget.chip
        peak = most_macs_per_second(chip)
        (allowed,) = np.nonzero(
            (space.weights <= budget.most_weights)
            & (space.macs <= min(budget.macs, peak / rate if rate else math.inf))
        )
        for price in _WEIGHT_PRICES:
            order = allowed[
                np.argsort((space.macs + price * space.weights)[allowed], kind="stable")
            ]
            yield order[np.diff(np.maximum.accumulate(space.capacity[order]), prepend=0) > 0]

    def _at_rate(self, index: int, rate: float) -> Candidate | None:
        found = self._candidate(index)
        return found if found.plan and found.plan.frames_per_second >= rate else None

    def refusal(self) -> DoesNotFit:
        """Why nothing keeps the budget, with the nearest that anything comes."""
        space, budget = self._space, self._budget
        smallest = self._candidate(int((space.macs + _WEIGHT_PRICES[0] * space.weights).argmin()))
        if space.weights.min() > budget.weights or space.macs.min() > budget.macs:
            return DoesNotFit(
                f"No network for these images has under {space.weights.min():,} weights or "
                f"{space.macs.min():,} MACs: raise estimate.max_weights or estimate.max_macs."
            )
        if smallest.plan is None:
            return DoesNotFit(
                "Even the smallest network for these images and classes does not fit the board: "
                "use smaller images or a larger board."
            )
        return DoesNotFit(
            f"No network keeps the budget. A minimal one has {smallest.network.weight_count:,} "
            f"weights and {smallest.network.macs:,} MACs, and reaches about "
            f"{smallest.plan.frames_per_second:,.0f} frames/s: ask for less, or use smaller images."
        )

    def _candidate(self, index: int) -> Candidate:
        if index not in self._tried:
            found = costed(self._space.recipe(index), self._shape, self._classes, self._budget)
            self._tried[index] = replace(found, capacity=float(self._space.capacity[index]))
        return self._tried[index]


def costed(recipe: Recipe, shape: Shape, classes: int, budget: Budget) -> Candidate:
    network = recipe.network(shape, classes)
    try:
        return Candidate(recipe, network, budget.plan(network))
    except DoesNotFit:
        return Candidate(recipe, network, None)
