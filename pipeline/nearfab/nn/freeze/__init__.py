"""A Keras model as a Network: exact, or refused with the layer's name.

It reads Keras 3 and Keras 2 models alike, and imports neither. Each kind of layer has a rule in
`nn.freeze.rules`.
"""

import math
from collections.abc import Iterator
from typing import Any

from nearfab.core.errors import BadInput
from nearfab.core.network import Network, Shape, format_shape
from nearfab.core.onnx.importer import blamed, finished
from nearfab.core.onnx.tracer import Tracer, View
from nearfab.nn.freeze.rules import RULES, Step, convert, kind_of, unsupported

CONTAINERS = ("Functional", "Model", "Sequential")


def to_network(model: Any, shape: Shape | None = None, keeps_sigmoid: bool = False) -> Network:
    """The model's inference, less a final softmax or sigmoid, with scalings folded away.

    `shape` is that of the images, for a model that takes them flat or with no channel axis.
    """
    if len(model.inputs) != 1 or len(model.outputs) != 1:
        raise BadInput(
            f"The model has {len(model.inputs)} input(s) and {len(model.outputs)} output(s). "
            "Save one that takes an image and returns its class scores."
        )
    taken = tuple(model.inputs[0].shape[1:])
    with blamed("The model"):
        tracer = Tracer(_image_shape(taken, shape))
        image = tracer.pixels()
        (result,) = _run(model, [image.moved(image.index.reshape(1, *taken))], tracer)
        traced = tracer.network(result, None, keeps_sigmoid)
    return finished(traced)


def _image_shape(taken: tuple[Any, ...], images: Shape | None) -> Shape:
    if not 1 <= len(taken) <= 3 or None in taken:
        raise BadInput(f"The model's input is {format_shape(taken)}; it must be one fixed image.")
    if images is None:
        if len(taken) < 3:
            raise BadInput(f"A {format_shape(taken)} input does not say what shape the images are.")
        return taken
    flat = taken == (math.prod(images),)
    if not flat and [n for n in taken if n > 1] != [n for n in images if n > 1]:
        raise BadInput(
            f"The model takes {format_shape(taken)} inputs, but the images are "
            f"{format_shape(images)}. Set data.size and data.channels, with channels last."
        )
    return images


def _run(model: Any, inputs: list[View], tracer: Tracer) -> list[View]:
    """Converts a model, nested or not, and returns its outputs."""
    if kind_of(model) == "Sequential" and len(inputs) == 1:
        model = getattr(model, "_functional", model)  # Keras 2's is a graph itself.
    values = dict(zip(map(id, model.inputs), inputs, strict=True))
    for layer, arguments, outputs in _nodes(model):
        operands = [values.get(id(each), each) for each in arguments]
        tensors = [each for each in arguments if id(each) in values]
        kind = kind_of(layer)
        if kind in CONTAINERS:
            results = _run(layer, [values[id(each)] for each in tensors], tracer)
        elif kind in RULES:
            results = [convert(Step(layer, operands, tuple(outputs[0].shape[1:]), tracer))]
        else:
            raise unsupported(layer.name, kind)
        values.update(zip(map(id, outputs), results, strict=True))
    return [values[id(output)] for output in model.outputs]


def _nodes(model: Any) -> Iterator[tuple[Any, list[Any], list[Any]]]:
    """Each call in running order: the layer, its tensors and constants, and its outputs.

    Neither Keras has a public way to walk a graph.
    """
    for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True):
        for node in nodes:
            if hasattr(node, "operation"):
                layer, args, kwargs = node.operation, node.arguments.args, node.arguments.kwargs
            else:
                layer, args, kwargs = node.layer, node.call_args, node.call_kwargs
            if not node.is_input:
                arguments = [*args, *(kwargs[key] for key in ("inputs", "y") if key in kwargs)]
                yield layer, [*_listed(arguments[0]), *arguments[1:]], _listed(node.outputs)


def _listed(items: Any) -> list[Any]:
    return list(items) if isinstance(items, list | tuple) else [items]
