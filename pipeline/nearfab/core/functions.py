"""Functions of one value, which a `Table` layer applies: as a formula, or as stored values."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Operator = Literal[
    "x", "add", "subtract", "multiply", "divide", "maximum", "minimum", "power",
    "abs", "sqrt", "exp", "log", "tanh", "sigmoid", "softplus", "erf",
]  # fmt: skip
"""The variable, and then functions under the names that `keras.ops` gives them."""


class _NumPy:
    """NumPy, with the three operators that it lacks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def sigmoid(values: NDArray) -> NDArray:
        return 1 / (1 + np.exp(-values))

    @staticmethod
    def softplus(values: NDArray) -> NDArray:
        return np.logaddexp(values, 0)

    @staticmethod
    def erf(values: NDArray) -> NDArray:
        from scipy.special import erf

        return erf(values)


@dataclass(frozen=True)
class Formula:
    """An expression in the variable X, such as `X * SIGMOID.of(X * 1.702)`."""

    operator: Operator
    operands: tuple[Formula | float, ...] = ()

    def __call__(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        with np.errstate(all="ignore"):
            return self.evaluate(values, _NumPy())

    def evaluate(self, values: Any, ops: Any) -> Any:
        """The result as `ops` computes it. With `keras.ops` it has a gradient."""
        if self.operator == "x":
            return values
        return getattr(ops, self.operator)(
            *(o.evaluate(values, ops) if isinstance(o, Formula) else o for o in self.operands)
        )

    def of(self, inner: Formula) -> Formula:
        """This function of the result of `inner`."""
        if self.operator == "x":
            return inner
        operands = (o.of(inner) if isinstance(o, Formula) else o for o in self.operands)
        return Formula(self.operator, tuple(operands))

    def for_channels(self, channels: NDArray[np.integer]) -> Formula:
        return self

    def clip(self, low: float, high: float) -> Formula:
        return Formula("minimum", (Formula("maximum", (self, low)), high))

    @cached_property
    def size(self) -> int:
        """How many operators one evaluation runs."""
        parts = (operand.size for operand in self.operands if isinstance(operand, Formula))
        return sum(parts) + (self.operator != "x")

    @cached_property
    def name(self) -> str:
        """What the function is called, however it is spelled."""
        found = self(_PROBE)
        same = (name for name, known in NAMED.items() if np.allclose(found, known(_PROBE), 0, 1e-3))
        return next(same, "function")

    def __add__(self, other: Formula | float) -> Formula:
        return Formula("add", (self, other))

    def __sub__(self, other: Formula | float) -> Formula:
        return Formula("subtract", (self, other))

    def __mul__(self, other: Formula | float) -> Formula:
        return Formula("multiply", (self, other))

    def __truediv__(self, other: Formula | float) -> Formula:
        return Formula("divide", (self, other))


@dataclass(frozen=True, eq=False)
class Lookup:
    """Stored results for the inputs `first`, `first` + 1, ... times 2**exponent.

    Any other input gives the result of the nearest of those. A quantized model's file holds its
    functions in this form, so that no machine's exp() has a say in its logits.
    """

    values: NDArray[np.floating]
    """Tables x entries."""
    choice: NDArray[np.integer]
    """The table of each channel."""
    first: int
    exponent: int
    name: str = "function"

    def __call__(self, values: NDArray[np.floating]) -> NDArray[np.floating]:
        steps = np.clip(np.rint(values * 2.0**-self.exponent), self.first, self.last)
        return self.values.astype(values.dtype).ravel()[steps.astype(np.intp) + self.starts]

    @property
    def last(self) -> int:
        return self.first + self.values.shape[1] - 1

    @property
    def starts(self) -> NDArray[np.integer]:
        """For each channel, the place of its result for zero among the flattened values."""
        return self.choice * self.values.shape[1] - self.first

    def for_channels(self, channels: NDArray[np.integer]) -> Lookup:
        return replace(self, choice=self.choice[channels])


Function = Formula | Lookup
"""Either is called with an array whose last axis is the channels, and keeps its float type."""

X = Formula("x")
SIGMOID = Formula("sigmoid", (X,))
TANH = Formula("tanh", (X,))
SOFTPLUS = Formula("softplus", (X,))
RELU6 = X.clip(0.0, 6.0)
HARD_SIGMOID = RELU6.of(X + 3.0) / 6.0
HARD_SWISH = X * RELU6.of(X + 3.0) / 6.0
SILU = X * SIGMOID
GELU = X * (Formula("erf", (X / math.sqrt(2),)) + 1.0) * 0.5
TANH_GELU = X * (TANH.of((X + X * X * X * 0.044715) * math.sqrt(2 / math.pi)) + 1.0) * 0.5
MISH = X * TANH.of(SOFTPLUS)
SOFTSIGN = X / (Formula("abs", (X,)) + 1.0)


def elu(alpha: float = 1.0) -> Formula:
    below = Formula("exp", (Formula("minimum", (X, 0.0)),)) - 1.0
    return Formula("maximum", (X, 0.0)) + below * alpha


SELU_ALPHA, SELU_GAIN = 1.6732632423543772, 1.0507009873554805
SELU = elu(SELU_ALPHA) * SELU_GAIN

NAMED = {
    "hard-swish": HARD_SWISH,
    "hard-sigmoid": HARD_SIGMOID,
    "sigmoid": SIGMOID,
    "tanh": TANH,
    "SiLU": SILU,
    "ReLU6": RELU6,
    "ELU": elu(),
    "SELU": SELU,
    "mish": MISH,
    "softplus": SOFTPLUS,
    "softsign": SOFTSIGN,
    "GELU": TANH_GELU,  # within the tolerance of the exact one
}
_PROBE = np.linspace(-8, 8, 129)
