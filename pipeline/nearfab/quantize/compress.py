"""The whole of compression: prune, choose widths, quantize, and try again if that lost too much."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nearfab.core.errors import DoesNotFit, GateFailed
from nearfab.core.network import INPUT, Format, Network
from nearfab.core.settings.quantize import MAX_BITS, MIN_BITS, QuantizeSettings
from nearfab.quantize import (
    calibration,
    fidelity,
    pixels,
    posttraining,
    pruning_policy,
    sensitivity,
    tables,
)
from nearfab.quantize.balancing import balance
from nearfab.quantize.calibration_set import BATCH_SIZE, CalibrationSet
from nearfab.quantize.channels import rescale, with_layers
from nearfab.quantize.posttraining import Quantized
from nearfab.quantize.search import Allocation, Search
from nearfab.quantize.sensitivity import Sensitivity
from nearfab.quantize.target import Cost, Target
from nearfab.quantize.widths import Tensor, Widths, by_layer, mean_weight_bits

log = logging.getLogger(__name__)

_LEAST_LOSS = 0.01
_AIM, _NO_NEED_TO_TRAIN = 0.5, 0.7
"""Drifts, as shares of the allowed loss. The rest is left for bad luck on other images."""
_ROUNDING_RECOVERY, _PRUNING_RECOVERY = 1.4, 5.0
"""Training usually divides the drift from rounding, and that from pruning, by about these."""
_ABOVE_FLOOR, _FORECAST_ERROR = 0.1, 1.5
_HOPELESS = 3.0
"""Points beyond the allowed loss, in a forecast that is not worth checking by training."""
_WORTH_TRAINING = 1.25
"""The gain in merit for which the slow path is taken, though the fast one would pass."""
_USUAL_BITS = 5.0
_WEIGHTS_PER_IMAGE = 100
"""With more weights for each training image, training mostly learns those images by heart."""
_UNUSED_SHARE = 0.05
"""Of the allowed loss: what dropping channels that seem to add nothing may cost."""
_PIXELS_SHARE = 0.25
"""Of the allowed loss: what rounding the pixels may cost, before a layer is added to spare them."""
_HEADROOM = 4.0
"""How far above its peak on the calibration images a channel under a ceiling must still reach."""
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 50, 400, 4000


@dataclass(frozen=True)
class Attempt:
    network: Network
    rounded: Quantized
    """The result before any training."""
    widths: Widths
    drift: float
    objection: str
    cost: Cost

    @property
    def trained(self) -> bool:
        return self.network is not self.rounded.network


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
        self._calibration_set, self._settings = calibration_set, settings
        self._fixed, self._target = fixed, target
        self._allowed, self._objection = max(allowed, _LEAST_LOSS), objection
        self._budget, self._enough = self._allowed * _AIM, self._allowed
        """The drift to aim for, and one at which to stop trying."""
        self._may_train = settings.method != "post-training"
        images = len(calibration_set.dataset.train)
        has_images = calibration_set.network.weight_count <= _WEIGHTS_PER_IMAGE * images
        self._training_pays = settings.method == "training" or (
            self._may_train and has_images and calibration_set.has_labels
        )
        usual = np.clip(_EPOCHS * images / BATCH_SIZE, _FEWEST_STEPS, _MOST_STEPS)
        self._steps = settings.steps or int(usual)
        self._lossless: Widths = {}
        """The widths of layers that only move pixels."""
        self._is_pruned = False
        self.attempts: list[Attempt] = []
        self.search: Search
        self._unpruned: Search
        self._baseline: Network
        """What plain rounding starts from: the frozen model, less what was pruned."""

    def run(self) -> Attempt:
        """The best attempt, which may still fail the gate."""
        self.search = search = self._prune()
        budget, steps = self._first_budget(), self._steps
        choice = search.choose(budget)
        if choice is None:
            raise self._out_of_reach(search)
        for _ in range(self._settings.attempts):
            last = self._quantize(choice, steps if self._training_pays else 0)
            if self._target.missed(last.cost):
                # The real weights cost more than their sketch: ask for more than those gave.
                faster = replace(self._target, frames_per_second=choice.cost.rate * 1.001)
                search = self._search_with(search.network, search.sensitivity, faster)
            elif not last.objection and last.drift <= self._enough:
                # The gate forgives what noise could explain, so passing it alone is not enough.
                break
            else:
                budget = choice.drift * min(0.6, self._budget / max(last.drift, 1e-9))
            following = search.choose(budget)
            if following and following.widths != choice.widths:
                choice = following
            elif self._training_pays and last.objection and not self._settings.steps:
                steps *= 2
            else:
                break
        best = min(self.attempts, key=self._rank)
        is_last_resort = self._may_train and not self._training_pays and best.objection
        if is_last_resort and self._calibration_set.has_labels:
            self._train(best.rounded, best.widths, steps)
        return min(self.attempts, key=self._rank)

    def advice(self) -> str:
        """For when the best attempt will not do."""
        nearest = self._unpruned.within(self._allowed * _AIM)
        if nearest.drift > self._allowed and min(self._fixed.values(), default=MAX_BITS) < MAX_BITS:
            return "Widen the layers whose bits are fixed, or raise quantize.max_loss."
        if self._target.chip and not nearest.cost.plan:
            return "Use a smaller network or a larger board, or raise quantize.max_loss."
        if self._target.missed(nearest.cost):
            return (
                f"The nearest result that keeps the accuracy is {nearest.cost}: ask for that, use "
                "a smaller network, or raise quantize.max_loss."
            )
        tried = (attempt.widths.items() - self._lossless.items() for attempt in self.attempts)
        is_widest = any(all(bits == MAX_BITS for _, bits in widths) for widths in tried)
        if is_widest and not self._is_pruned:
            return (
                f"Every width is {MAX_BITS} bits already: add images, or raise quantize.max_loss."
            )
        return "Prune less, or raise quantize.attempts, quantize.steps or quantize.max_loss."

    def _rank(self, attempt: Attempt) -> tuple[bool, bool, float]:
        return bool(self._target.missed(attempt.cost)), bool(attempt.objection), attempt.drift

    def _first_budget(self) -> float:
        """More than rounding alone can meet, if the better design is worth training for."""
        if not self._training_pays:
            return self._budget
        bolder = self._budget * _ROUNDING_RECOVERY
        plain, bold = self.search.cheapest(self._budget), self.search.cheapest(bolder)
        if not (plain and bold):
            return self._budget
        bits = mean_weight_bits(self.search.network, plain.widths)
        is_wide = bits > _USUAL_BITS and not plain.cost.is_shared
        worthwhile = bold.merit > plain.merit * (1 if is_wide else _WORTH_TRAINING)
        return bolder if worthwhile or self._settings.method == "training" else self._budget

    def _quantize(self, choice: Allocation, steps: int) -> Attempt:
        """The best of every method at these widths. With no `steps`, nothing is trained."""
        data, widths, narrow = self._calibration_set, choice.widths, self._target.narrow
        results = (
            posttraining.quantize(self.search.network, widths, data.images, narrow),
            posttraining.round_plainly(self._baseline, widths, data.images, narrow),
        )
        drift, start = min(((data.drift(r.network), r) for r in results), key=lambda pair: pair[0])
        rounded = self._judged(start.network, start, widths, drift)
        is_close = rounded.drift <= self._allowed * _NO_NEED_TO_TRAIN and not rounded.objection
        if not steps or (is_close and self._settings.method != "training"):
            return rounded
        return min(rounded, self._train(start, widths, steps), key=self._rank)

    def _train(self, start: Quantized, widths: Widths, steps: int) -> Attempt:
        from nearfab.quantize import aware

        network = aware.train(start, self._calibration_set, steps)
        return self._judged(network, start, widths, self._calibration_set.drift(network))

    def _judged(self, network: Network, start: Quantized, widths: Widths, drift: float) -> Attempt:
        objection, cost = self._objection(network), self._target.cost(network)
        attempt = Attempt(network, start, widths, drift, objection, cost)
        log.info(
            "%s %.1f bits a weight: %s, and a drift of %.2f point.",
            "Trained for" if attempt.trained else "Rounded to",
            mean_weight_bits(network, widths),
            cost,
            drift,
        )
        self.attempts.append(attempt)
        return attempt

    def _prune(self) -> Search:
        """The search for widths, on the network that pruning leaves."""
        data, settings = self._calibration_set, self._settings
        asked = pruning_policy.asked(data.network, settings)
        open_to = pruning_policy.left_open(data.network, settings, self._fixed)
        # A width in the settings does not protect channels that add nothing. A recipe's does.
        set_here = settings.by_layer("weight_bits", [conv.name for conv in data.network.convs])
        by_recipe = {t: bits for t, bits in self._fixed.items() if t.layer not in set_here}
        self._baseline = pruning_policy.without_unused(
            data,
            pruning_policy.left_open(data.network, settings, by_recipe),
            self._target,
            self._allowed * _UNUSED_SHARE,
        )
        self._baseline = tables.with_gate_tables(self._with_whole_pixels(self._baseline))
        self._fixed = self._fixed | {
            Tensor(tables.gate_table_name(name), "activation"): bits
            for name, bits in by_layer(self._fixed, "activation").items()
        }
        network = balance(self._baseline, data.images, _HEADROOM)
        self._unpruned = self._search(asked.applied_to(network, data))
        self._accept_floor(self._unpruned)
        chosen, search = self._cheapest_policy(network, asked, open_to)
        if chosen and self._may_train:
            from nearfab.quantize import aware

            start = replace(chosen, weights={}).applied_to(network, data)
            trained = aware.prune(start, chosen.weights, data, self._steps)
            if data.drift(trained) < data.drift(search.network):
                search = self._search(balance(trained, data.images, _HEADROOM))
        if chosen:
            self._is_pruned = True
            self._baseline = search.network
        return search

    def _accept_floor(self, search: Search) -> None:
        """Where even the widest widths drift too much, aims a little above their drift instead.

        Most of that drift is from a few maps, and bits of other tensors would be spent for nothing.
        """
        floor = search.least_drift
        if floor > self._allowed and not self._training_pays:
            self._budget = floor + min(self._budget, floor * _ABOVE_FLOOR)
            self._enough = self._budget * _FORECAST_ERROR

    def _with_whole_pixels(self, network: Network) -> Network:
        """Replaces the layer that takes an offset from the pixels, if rounding it costs much."""
        if (first := pixels.offset_layer(network)) is None:
            return network
        tensor, data = Tensor(first.name, "activation"), self._calibration_set
        if self._fixed.get(tensor, MAX_BITS) < MAX_BITS:
            return network
        grid = Format(MAX_BITS, signed=True, exponent=0, rounding="even")
        peaks = calibration.peaks(calibration.apply(first, {INPUT: data.images.astype(np.float32)}))
        filled = rescale(network, first, grid.high / np.where(peaks > 0, peaks, 1))
        rounded = with_layers(filled, [replace(filled.layers[0], output=grid)])
        if data.drift(rounded) <= self._allowed * _PIXELS_SHARE:
            return network
        padded = pixels.pad_with_offset(network)
        self._lossless = pixels.widths(padded)
        return padded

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
            if best[0] <= self._enough:
                break
            pruned = deeper.applied_to(network, self._calibration_set)
            search = self._search_with(pruned, unpruned.sensitivity, self._target)
            best = min(best, (self._harm(search), deeper, search), key=lambda option: option[0])
        if math.isinf(best[0]):
            raise self._out_of_reach(search)
        if best[0] > self._allowed + _HOPELESS:
            raise GateFailed(
                f"Reaching {missed} would cost {fidelity.in_words(best[0])} of accuracy. "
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
        return self._search_with(network, measured, self._target)

    def _search_with(self, network: Network, measured: Sensitivity, target: Target) -> Search:
        return Search(network, measured, self._fixed | self._lossless, target)
