"""One operation of a model, as the operators in `core.onnx.operators` are given it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearfab.core.onnx.tracer import Tracer, Unsupported, View


@dataclass
class Call:
    """A node with its inputs: Views where they depend on the image, and otherwise arrays."""

    operator: str
    inputs: list[Any]
    attributes: dict[str, Any]
    tracer: Tracer
    channels_last: bool = False
    steps: NDArray | None = None
    """If the second input is quantized weights, the real size of each one's integer step."""

    @property
    def data(self) -> View:
        if not isinstance(self.inputs[0], View):
            raise Unsupported("takes the image as a later input: make it the first")
        return self.inputs[0]

    def constant(self, position: int, default: Any = None) -> Any:
        value = self.inputs[position] if position < len(self.inputs) else None
        if isinstance(value, View):
            raise Unsupported("has parameters that depend on the image: make them constants")
        return default if value is None else value

    def operands(self) -> tuple[list[View], list[NDArray]]:
        """The tensors and the constants of a commutative operation."""
        views = [value for value in self.inputs if isinstance(value, View)]
        return views, [value for value in self.inputs if not isinstance(value, View)]


Operator = Callable[[Call], View]


def number(values: NDArray | float) -> float:
    if len(distinct := np.unique(values)) != 1:
        raise Unsupported("has a parameter that differs between channels: use one for all")
    return float(distinct[0])
