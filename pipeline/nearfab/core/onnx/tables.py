"""A Table in ONNX: a formula as its operators, and stored values as a Gather."""

import math
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper

from nearfab.core.functions import Formula, Lookup, Operator
from nearfab.core.network import Table
from nearfab.core.onnx.builder import GraphBuilder
from nearfab.core.onnx.call import Call, number
from nearfab.core.onnx.tracer import View

LOOKUP = "Lookup"
"""The node that `with_lookup_nodes` makes. It is in no file."""
ONNX_NAMES: dict[Operator, str] = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
    "power": "Pow",
    "abs": "Abs",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "erf": "Erf",
}


def write_table(graph: GraphBuilder, table: Table, tensor: str) -> str:
    """`tensor` has its channels first."""
    name, function = table.name, table.function

    def gained(operator: str, tensor: str, gains: np.ndarray) -> str:
        if (gains == 1).all():
            return tensor
        constant = graph.constant(f"{name}_gains", gains.reshape(-1, 1, 1))
        return graph.node(operator, f"{name}_gained", [tensor, constant])

    tensor = gained("Div", tensor, table.input_gains)
    if isinstance(function, Formula):
        return gained("Mul", _write_formula(graph, name, function, tensor), table.output_gains)
    # In a float network, the input may lie anywhere.
    step, last = 2.0**function.exponent, function.last
    for operator, value in ("Div", step), ("Max", function.first), ("Min", last):
        constant = graph.constant(f"{name}_{operator.lower()}", value)
        tensor = graph.node(operator, f"{name}_steps", [tensor, constant])
    tensor = graph.node("Round", f"{name}_steps", [tensor])
    tensor = graph.node("Cast", f"{name}_places", [tensor], kind=np.int64, to=TensorProto.INT64)
    starts = function.starts.reshape(-1, 1, 1)
    inputs = [tensor, graph.constant(f"{name}_starts", starts, np.int64)]
    entries = graph.node("Add", f"{name}_entries", inputs, kind=np.int64)
    inputs = [graph.constant(f"{name}_values", function.values.ravel()), entries]
    result = graph.node("Gather", name, inputs, graph.dims[entries], doc_string=function.name)
    return gained("Mul", result, table.output_gains)


def _write_formula(graph: GraphBuilder, name: str, formula: Formula, variable: str) -> str:
    """The last node is the one called `name`."""
    tensors: dict[Formula | float, str] = {}

    def write(part: Formula | float) -> str:
        if not isinstance(part, Formula):
            return graph.constant(f"{name}_constant{len(tensors)}", part)
        if part.operator == "x":
            return variable
        if part not in tensors:
            inputs = [write(operand) for operand in part.operands]
            node = name if part is formula else f"{name}_{part.operator}{len(tensors)}"
            tensors[part] = graph.node(
                ONNX_NAMES[part.operator], node, inputs, graph.dims[variable]
            )
        return tensors[part]

    return write(formula)


def with_lookup_nodes(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Puts one node in place of each run of them that `write_table` made of stored values."""
    pattern = ["Div", "Max", "Min", "Round", "Cast", "Add", "Gather"]
    result: list[onnx.NodeProto] = []
    for node in nodes:
        result.append(node)
        run = result[-len(pattern) :]
        if [(each.op_type, each.domain) for each in run] != [(kind, "") for kind in pattern]:
            continue
        divide, low, high, _, cast, add, _ = run
        feeds = [each.input[:1] for each in run[1:-1]] + [node.input[1:]]
        integers = [attribute.i for attribute in cast.attribute] == [TensorProto.INT64]
        if integers and feeds == [each.output[:] for each in run[:-1]]:
            inputs = [*divide.input, *low.input[1:], *high.input[1:], *add.input[1:], node.input[0]]
            lookup = helper.make_node(LOOKUP, inputs, node.output, node.name, label=node.doc_string)
            result[-len(pattern) :] = [lookup]
    return result


def read_lookup(call: Call) -> View:
    step, first, last = (number(call.constant(position)) for position in (1, 2, 3))
    values = call.constant(5).reshape(-1, int(last - first) + 1)
    starts = np.broadcast_to(call.constant(4), (call.data.index.shape[1], 1, 1)).ravel()
    choice, rest = np.divmod(starts + int(first), values.shape[1])
    mantissa, exponent = math.frexp(step)
    if mantissa != 0.5 or rest.any() or not 0 <= choice.min() <= choice.max() < len(values):
        raise ValueError("its tables do not match its input")
    name = call.attributes["label"][:20] or "function"
    return call.tracer.look_up(call.data, Lookup(values, choice, int(first), exponent - 1, name))
