"""What the readers of Keras, ONNX and TFLite models share around the tracer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from nearfab.core.errors import BadInput
from nearfab.core.network import PIXELS, Network, Shape
from nearfab.core.onnx.chains import with_tables
from nearfab.core.onnx.fold import fold
from nearfab.core.onnx.rescale import with_integer_scalings
from nearfab.core.onnx.tidy import tidy
from nearfab.core.onnx.tracer import Quantizers, Tracer, Unsupported, View, trace_any_layout

MAX_NODES = 5_000
USUAL_ADVICE = (
    "use convolutions, pools, dense layers, batch norm, sums, products, concatenation, "
    "and activations that take one value at a time"
)

Walk = Callable[[Tracer, View], View]
"""Takes a model's input through all of its operations."""


def import_network(
    walk: Walk,
    dims: tuple[int, ...],
    hint: Shape | None,
    scale: Any = 1.0,
    offset: Any = 0.0,
    quantizers: Quantizers = "ignore",
    keeps_sigmoid: bool = False,
) -> Network:
    """The model as a function of raw pixels, given that it expects `scale * pixels + offset`."""

    def trace(tracer: Tracer, image: View) -> Network:
        tracer.quantizers = quantizers
        if np.any(scale != np.ones(1)) or np.any(offset):
            pixels = tracer.pixels()
            if {np.size(scale), np.size(offset)} - {1, pixels.index.shape[3]}:
                raise BadInput("The input's scaling needs one number, or one for each channel.")
            tracer.name = "scaling"
            image = tracer.scale(pixels, scale, offset).moved(image.index)
        pixel_format = PIXELS if quantizers == "round" else None
        return tracer.network(walk(tracer, image), pixel_format, keeps_sigmoid)

    return finished(trace_any_layout(dims, hint, trace))


def finished(traced: Network) -> Network:
    """Folds a tracer's small layers. A quantized network also gets its integer form."""
    with np.errstate(all="ignore"):
        network = fold(with_tables(traced))
    for conv in network.convs:
        if not (np.isfinite(conv.weights).all() and np.isfinite(conv.bias).all()):
            raise BadInput(f"Layer {conv.name!r} has weights that are not finite: train it again.")
    return tidy(with_integer_scalings(network)) if network.input_format else network


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise Unsupported(f"has {count:,} operations, past the limit of {MAX_NODES:,}")


@contextmanager
def blamed(label: str) -> Iterator[None]:
    """Puts the name of a node before whatever goes wrong in reading it."""
    try:
        with np.errstate(all="ignore"):
            yield
    except Unsupported as error:
        raise BadInput(f"{label} {error}.") from None
    except BadInput:
        raise
    except Exception as error:  # Anything at all can be wrong with a file.
        raise BadInput(f"{label} is malformed ({error!r}): export it again.") from error


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise BadInput(f"{path.name}: the model {error}.") from None
    except BadInput as error:
        raise BadInput(f"{path.name}: {error}") from None
