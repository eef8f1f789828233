"""Which of a network's tensors have a width to choose."""

from typing import Literal, NamedTuple, assert_never

from nearfab.core.network import (
    Add,
    Concat,
    Conv,
    Layer,
    Network,
    Pool,
    Product,
    Table,
)

Kind = Literal["weight", "activation"]


class Tensor(NamedTuple):
    layer: str
    kind: Kind


Widths = dict[Tensor, int]


def makes_new_values(layer: Layer) -> bool:
    """False for a layer that only picks among its input's values, which need no new rounding."""
    match layer:
        case Pool():
            picks = layer.kind == "max"
        case Add():
            picks = len(layer.inputs) == 1
        case Conv() | Concat() | Product() | Table():
            picks = False
        case _:
            assert_never(layer)
    return not (picks and layer.activation.slope in (0, 1) and layer.activation.ceiling is None)


def tensors(network: Network) -> list[Tensor]:
    """Logits keep every bit, so the last layer's output is not among them."""
    weights = [Tensor(conv.name, "weight") for conv in network.convs]
    rounded = filter(makes_new_values, network.layers[:-1])
    return weights + [Tensor(layer.name, "activation") for layer in rounded]


def by_layer(widths: Widths, kind: Kind) -> dict[str, int]:
    return {tensor.layer: bits for tensor, bits in widths.items() if tensor.kind == kind}


def mean_weight_bits(network: Network, widths: Widths) -> float:
    bits = by_layer(widths, "weight")
    return sum(bits[conv.name] * conv.weights.size for conv in network.convs) / network.weight_count
