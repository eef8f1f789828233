"""The whole of compression: prune, choose widths, quantize, and try again if that lost too much."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nearfab.core import reference
from nearfab.core.errors import DoesNotFit, GateFailed
from nearfab.core.network import Network
from nearfab.core.settings.quantize import MIN_BITS, QuantizeSettings
from nearfab.quantize import posttraining, pruning_policy, sensitivity
from nearfab.quantize.calibration_set import BATCH_SIZE, CalibrationSet
from nearfab.quantize.channels import balance
from nearfab.quantize.search import Allocation, Search
from nearfab.quantize.target import Cost, Target
from nearfab.quantize.widths import Widths, mean_weight_bits

log = logging.getLogger(__name__)

_LEAST_LOSS = 0.01
_AIM, _NO_NEED_TO_TRAIN = 0.5, 0.7
"""Drifts, as shares of the allowed loss. The rest is left for bad luck on other images."""
_ROUNDING_RECOVERY, _PRUNING_RECOVERY = 1.4, 5.0
"""Training usually divides the drift from rounding, and that from pruning, by about these."""
_HOPELESS = 3.0
"""Points beyond the allowed loss, in a forecast that is not worth checking by training."""
_WORTH_TRAINING = 1.25
"""The gain in merit for which the slow path is taken, though the fast one would pass."""
_USUAL_BITS = 5.0
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 50, 400, 4000


@dataclass(frozen=True)
class Attempt:
    network: Network
    original: Network
    """The float network with the same channels, at the same scales."""
    widths: Widths
    trained: bool
    drift: float
    objection: str
    cost: Cost


class Compression:
    """`run` raises, before any training, if the goals are out of reach."""

    def __init__(
        self,
        calibration_set: CalibrationSet,
        settings: QuantizeSettings,
        fixed: Widths,
        target: Target,
        allowed: float,
        objection: Callable[[Network], str],
    ) -> None:
        """`allowed` is the loss in points, and `objection` what the gate has against a network."""
        self._calibration_set, self._settings, self._fixed, self._target = (
            calibration_set,
            settings,
            fixed,
            target,
        )
        self._allowed, self._objection = max(allowed, _LEAST_LOSS), objection
        self._budget = self._allowed * _AIM
        self._may_train = settings.method != "post-training"
        usual = np.clip(
            _EPOCHS * len(calibration_set.dataset.train) / BATCH_SIZE, _FEWEST_STEPS, _MOST_STEPS
        )
        self._steps = settings.steps or int(usual)
        self.attempts: list[Attempt] = []
        self.search: Search
        self._unpruned: Search

    def run(self) -> Attempt:
        """The best attempt, which may still fail the gate."""
        self.search = search = self._prune()
        budget, steps = self._first_budget(), self._steps
        choice = search.choose(budget)
        if choice is None:
            raise self._out_of_reach(search)
        for _ in range(self._settings.attempts):
            last = self._quantize(choice, steps)
            if self._target.missed(last.cost):
                # The real weights cost more than their stand-ins: ask for more than those gave.
                faster = replace(self._target, frames_per_second=choice.cost.rate * 1.001)
                search = Search(search.network, search.sensitivity, self._fixed, faster)
            elif not last.objection and last.drift <= self._allowed:
                # The gate forgives what noise could explain, so passing it alone is not enough.
                break
            else:
                budget = choice.drift * min(0.6, self._budget / max(last.drift, 1e-9))
            following = search.choose(budget)
            if following and following.widths != choice.widths:
                choice = following
            elif self._may_train and last.objection and not self._settings.steps:
                steps *= 2
            else:
                break
        return min(self.attempts, key=self._rank)

    def advice(self) -> str:
        """For when the best attempt will not do."""
        nearest = self._unpruned.within(self._budget)
        if nearest.drift > self._allowed and self._fixed:
            return "Widen the layers whose bits are fixed, or raise quantize.max_loss."
        if self._target.chip and not nearest.cost.plan:
            return "Use a smaller network or a larger board, or raise quantize.max_loss."
        if self._target.missed(nearest.cost):
            return (
                f"The nearest result that keeps the accuracy is {nearest.cost}: ask for that, use "
                "a smaller network, or raise quantize.max_loss."
            )
        return "Prune less, or raise quantize.attempts, quantize.steps or quantize.max_loss."

    def _rank(self, attempt: Attempt) -> tuple[bool, bool, float]:
        return bool(self._target.missed(attempt.cost)), bool(attempt.objection), attempt.drift

    def _first_budget(self) -> float:
        """More than rounding alone can meet, if the better design is worth training for."""
        bolder = self._budget * _ROUNDING_RECOVERY
        plain, bold = self.search.choose(self._budget), self.search.choose(bolder)
        if not (self._may_train and plain and bold):
            return self._budget
        is_wide = mean_weight_bits(self.search.network, plain.widths) > _USUAL_BITS
        worthwhile = bold.merit > plain.merit * (1 if is_wide else _WORTH_TRAINING)
        return bolder if worthwhile or self._settings.method == "training" else self._budget

    def _quantize(self, choice: Allocation, steps: int) -> Attempt:
        calibration_set, network = self._calibration_set, self.search.network
        start = posttraining.quantize(
            network, choice.widths, calibration_set.images, self._target.narrow
        )
        if self._settings.method != "training":
            rounded = self._judged(start, choice, trained=False)
            is_close = rounded.drift <= self._allowed * _NO_NEED_TO_TRAIN and not rounded.objection
            if is_close or not self._may_train:
                return rounded
        from nearfab.quantize import aware

        self._judged(
            replace(start, network=aware.train(start, calibration_set, steps)), choice, trained=True
        )
        return min((each for each in self.attempts if each.widths == choice.widths), key=self._rank)

    def _judged(self, result: posttraining.Quantized, choice: Allocation, trained: bool) -> Attempt:
        network = result.network
        judged = (
            self._calibration_set.drift(network),
            self._objection(network),
            self._target.cost(network),
        )
        attempt = Attempt(network, result.original, choice.widths, trained, *judged)
        log.info(
            "%s %.1f bits a weight: %s, and a drift of %.2f point.",
            "Trained for" if trained else "Rounded to",
            mean_weight_bits(network, choice.widths),
            attempt.cost,
            attempt.drift,
        )
        self.attempts.append(attempt)
        return attempt

    def _prune(self) -> Search:
        """The search for widths, on the network that pruning leaves."""
        calibration_set, network = (
            self._calibration_set,
            self._balanced(self._calibration_set.network),
        )
        asked = pruning_policy.asked(network, self._settings)
        open_to = pruning_policy.left_open(network, self._settings, self._fixed)
        network = pruning_policy.without_unused(network, open_to, calibration_set, self._target)
        self._unpruned = self._search(asked.applied_to(network, calibration_set))
        chosen, search = self._cheapest_policy(network, asked, open_to)
        if not (chosen and self._may_train):
            return search
        from nearfab.quantize import aware

        network = replace(chosen, weights={}).applied_to(network, calibration_set)
        return self._search(
            self._balanced(aware.prune(network, chosen.weights, calibration_set, self._steps))
        )

    def _cheapest_policy(
        self, network: Network, asked: pruning_policy.PruningPolicy, open_to: list[str]
    ) -> tuple[pruning_policy.PruningPolicy, Search]:
        """The pruning under which the goals are forecast to cost the least accuracy."""
        unpruned = search = self._unpruned
        missed = self._target.missed(unpruned.within(self._budget).cost)
        if not missed:
            return asked, unpruned
        best = (self._harm(unpruned), asked, unpruned)
        for deeper in pruning_policy.deeper(network, asked, open_to, self._target):
            if best[0] <= self._allowed:
                break
            pruned = deeper.applied_to(network, self._calibration_set)
            search = Search(pruned, unpruned.sensitivity, self._fixed, self._target)
            best = min(best, (self._harm(search), deeper, search), key=lambda option: option[0])
        if math.isinf(best[0]):
            raise self._out_of_reach(search)
        if best[0] > self._allowed + _HOPELESS:
            raise GateFailed(
                f"Reaching {missed} would cost about {best[0]:.1f} points of accuracy. "
                + self.advice()
            )
        return best[1:]

    def _harm(self, search: Search) -> float:
        if (choice := search.choose(self._budget)) is None:
            return math.inf
        pruning = self._calibration_set.drift(search.network)
        if self._may_train:
            return choice.drift / _ROUNDING_RECOVERY + pruning / _PRUNING_RECOVERY
        return choice.drift + pruning

    def _out_of_reach(self, search: Search) -> DoesNotFit:
        limit = search.uniform(MIN_BITS).cost
        return DoesNotFit(
            f"No widths reach {self._target.missed(limit)}: the narrowest give {limit}. "
            + self.advice()
        )

    def _search(self, network: Network) -> Search:
        measured = sensitivity.measure(network, self._calibration_set, self._target.narrow)
        return Search(network, measured, self._fixed, self._target)

    def _balanced(self, network: Network) -> Network:
        return balance(network, reference.maps(network, self._calibration_set.images))
