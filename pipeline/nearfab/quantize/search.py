"""Chooses every tensor's width, from its sensitivity and the planner's costs.

The planner's costs move in jumps, which a search cannot follow a bit at a time. So its smooth
trends for logic and for memory each order the possible narrowings into a ladder, and the
planner judges rungs of those ladders.
"""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property

from nearfab.accelerator.planner import trend
from nearfab.core.network import INPUT, PIXELS, Network
from nearfab.core.settings.quantize import MAX_BITS, MIN_BITS
from nearfab.quantize.sensitivity import Sensitivity, predicted_drift
from nearfab.quantize.target import Cost, Target, is_slow_to_plan
from nearfab.quantize.widths import Tensor, Widths

_LOGIC_SHARES = (0.95, 0.7, 0.3, 0.02)
"""One ladder for each: how much logic counts against memory. One more narrows only weights."""
_FEW_LOGIC_SHARES = (0.7,)
"""For a network that is slow to plan, where the planner is asked as seldom as possible."""
_AS_FAST = 0.995
_SHARED_RUNGS = 16
"""How many of a ladder's rungs are candidates for a shared engine."""
_BYTES_WORTH = 0.5
"""Halving the weights is worth as much as 2**this times the frame rate."""
_REFUND_TRIES, _FEW_REFUND_TRIES = 12, 2


@dataclass(frozen=True)
class Allocation:
    widths: Widths
    drift: float
    """Predicted, without any training."""
    cost: Cost

    @property
    def merit(self) -> float:
        return (self.cost.speed or 1.0) / self.cost.weight_bytes**_BYTES_WORTH


class Search:
    def __init__(
        self, network: Network, sensitivity: Sensitivity, fixed: Widths, target: Target
    ) -> None:
        self.network, self.sensitivity, self.target = network, sensitivity, target
        self._fixed = {tensor: fixed[tensor] for tensor in sensitivity if tensor in fixed}
        self._free = [tensor for tensor in sensitivity if tensor not in fixed]
        self._choices: dict[tuple[int, ...], Allocation] = {}
        self._convs = {conv.name: conv for conv in network.convs}
        # The tensor whose width each map has: a max-pool passes on its input's.
        self._source = {INPUT: Tensor(INPUT, "activation")}
        for layer in network.layers:
            own = Tensor(layer.name, "activation")
            self._source[layer.name] = own if own in sensitivity else self._source[layer.inputs[0]]
        self._is_large = is_slow_to_plan(network)
        shares = _FEW_LOGIC_SHARES if self._is_large else _LOGIC_SHARES
        self._ladders = [self._ladder(self._free, share) for share in shares]
        if self._is_large or not target.chip:
            self._ladders.append(self._weights_ladder)

    @property
    def least_drift(self) -> float:
        return self._drift(self._ladders[0][0])

    def uniform(self, bits: int) -> Allocation:
        return self._choice(dict.fromkeys(self._free, bits) | self._fixed)

    def within(self, budget: float) -> Allocation:
        """The fastest and smallest choice whose drift is within `budget`, whatever the goals."""
        rungs = [ladder[self._last_within(ladder, budget)] for ladder in self._ladders]
        return max(map(self._choice, rungs), key=lambda choice: choice.merit)

    def choose(self, budget: float) -> Allocation | None:
        """The cheapest choice, with every bit given back that costs nothing."""
        if (best := self.cheapest(budget)) is None:
            return None
        return self._widest_as_fast(best, budget) if best.cost.is_shared else self._refund(best)

    def cheapest(self, budget: float) -> Allocation | None:
        """The best choice that meets the goals: within `budget`, or else as near as can be."""
        found = []
        for ladder in self._ladders:
            rungs = ladder[self._last_within(ladder, budget) :]
            if self._meets(rungs[0]):
                found.append(self._choice(rungs[0]))
            elif not self._is_large or self._meets(rungs[-1]):
                first = bisect_left(rungs, True, key=self._meets)
                found += [self._choice(widths) for widths in rungs[first : first + 1]]
        return min(found, key=lambda each: (max(each.drift, budget), -each.merit), default=None)

    @cached_property
    def _weights_ladder(self) -> list[Widths]:
        weights = [tensor for tensor in self._free if tensor.kind == "weight"]
        return self._ladder(weights, logic_share=0.0)

    def _widest_as_fast(self, choice: Allocation, budget: float) -> Allocation:
        """For a shared engine, whose multipliers are as wide whatever the widths.

        Narrower maps save nothing there, and narrower weights only the wait for memory.
        """
        ladder = self._weights_ladder
        last = self._last_within(ladder, max(budget, choice.drift))
        rungs = [ladder[math.ceil(last * n / _SHARED_RUNGS)] for n in range(_SHARED_RUNGS + 1)]
        speed = _AS_FAST * max(choice.cost.speed, self._choice(rungs[-1]).cost.speed)

        def will_do(widths: Widths) -> bool:
            return self._choice(widths).cost.speed >= speed and self._meets(widths)

        first = 0 if will_do(rungs[0]) else bisect_left(rungs, True, key=will_do)
        return self._choice(rungs[first]) if first < len(rungs) else choice

    def _refund(self, choice: Allocation) -> Allocation:
        """Gives bits back, to the most sensitive tensors first, wherever they cost nothing."""
        most_bytes = self.target.weight_bytes
        if math.isinf(most_bytes):
            most_bytes = choice.cost.weight_bytes * 1.03
        tensors, speed = list(self._free), choice.cost.speed
        for _ in range(_FEW_REFUND_TRIES if self._is_large else _REFUND_TRIES):
            widths = choice.widths
            drifts = {t: self.sensitivity[t][widths[t]] for t in tensors if widths[t] < MAX_BITS}
            if not drifts or max(drifts.values()) < choice.drift / (4 * len(widths)):
                break
            worst = max(drifts, key=drifts.__getitem__)
            wider = self._choice(widths | {worst: widths[worst] + 1})
            if wider.cost.speed >= speed and wider.cost.weight_bytes <= most_bytes:
                choice = wider
            else:
                tensors.remove(worst)
        return choice

    def _meets(self, widths: Widths) -> bool:
        return not self.target.missed(self._choice(widths).cost)

    def _choice(self, widths: Widths) -> Allocation:
        key = tuple(widths[tensor] for tensor in self.sensitivity)
        if key not in self._choices:
            cost = self.target.forecast(self.network, widths)
            self._choices[key] = Allocation(widths, self._drift(widths), cost)
        return self._choices[key]

    def _drift(self, widths: Widths) -> float:
        return predicted_drift(self.sensitivity, widths)

    def _last_within(self, ladder: list[Widths], budget: float) -> int:
        return max(bisect_right(ladder, budget, key=self._drift) - 1, 0)

    def _ladder(self, free: list[Tensor], logic_share: float) -> list[Widths]:
        """From the widest to the narrowest, each rung saving the most for the drift it adds."""
        typical = dict.fromkeys(self.sensitivity, 5)
        convs = self.network.convs
        logic, memory = map(sum, zip(*(self._usage(c.name, typical) for c in convs), strict=True))
        touched = {
            tensor: [
                conv.name
                for conv in convs
                if tensor in (Tensor(conv.name, "weight"), self._source[conv.inputs[0]])
            ]
            for tensor in free
        }

        def price(tensor: Tensor, widths: Widths) -> float:
            usages = [self._usage(name, widths) for name in touched[tensor]]
            shares = (logic_share * a / logic + (1 - logic_share) * b / memory for a, b in usages)
            # A map that no conv reads still passes through adders and queues.
            return sum(shares) + 1e-4 * widths[tensor]

        def worth(tensor: Tensor, widths: Widths) -> float:
            """Of the better of one and two bits less, since savings can come in pairs of bits."""
            now, drifts = widths[tensor], self.sensitivity[tensor]
            return max(
                (price(tensor, widths) - price(tensor, widths | {tensor: bits}))
                / (drifts[bits] - drifts[now])
                for bits in range(max(now - 2, MIN_BITS), now)
            )

        ladder = [dict.fromkeys(self._free, MAX_BITS) | self._fixed]
        worths = {tensor: worth(tensor, ladder[0]) for tensor in free}
        while worths:
            best = max(worths, key=worths.__getitem__)
            ladder.append(ladder[-1] | {best: ladder[-1][best] - 1})
            if ladder[-1][best] == MIN_BITS:
                del worths[best]
            for tensor in worths:
                if tensor == best or not set(touched[tensor]).isdisjoint(touched[best]):
                    worths[tensor] = worth(tensor, ladder[-1])
        return ladder

    def _usage(self, name: str, widths: Widths) -> tuple[float, float]:
        conv = self._convs[name]
        value = widths.get(self._source[conv.inputs[0]], PIXELS.bits)
        return trend(self.network, conv, widths[Tensor(name, "weight")], value)
