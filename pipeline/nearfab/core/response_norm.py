"""Local response normalisation, from layers that have an integer form."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nearfab.core.functions import Formula, X
from nearfab.core.network import RELU, Conv, Layer, Product, Table


def response_norm(
    name: str, source: str, channels: int, size: int, alpha: float, beta: float, bias: float
) -> list[Layer]:
    """x / (bias + alpha * the sum of squares over `size` channels) ** beta.

    As in ONNX, an even `size` reaches one channel further up than down.
    """
    squares, sums, factors = (f"{name}_{part}" for part in ("squares", "sums", "factors"))
    offsets = np.arange(1 - channels, channels)
    near = ((offsets >= -((size - 1) // 2)) & (offsets <= size // 2)).astype(np.float32)
    band = sliding_window_view(near, channels)[None, None, :, ::-1]
    factor = Formula("power", (X * alpha + bias, -beta))
    return [
        Table.plain(squares, source, X * X, channels),
        # The ReLU changes no sum. It says that the table needs no negative inputs.
        Conv(name=sums, inputs=(squares,), weights=band, bias=np.zeros(channels), activation=RELU),
        Table.plain(factors, sums, factor, channels),
        Product(name=name, inputs=(source, factors)),
    ]
