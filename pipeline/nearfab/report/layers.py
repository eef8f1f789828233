"""One row for each layer: its shape, its widths and errors, and its hardware."""

from pathlib import Path
from typing import Any, assert_never

from nearfab.core.errors import BadInput
from nearfab.core.integer import unit_bits
from nearfab.core.network import (
    LINEAR,
    Add,
    Concat,
    Conv,
    Layer,
    Network,
    Pool,
    Product,
    Table,
    Window,
    format_shape,
)


def layer_rows(
    folder: Path, report: dict[str, Any], detail: dict[str, Any]
) -> list[dict[str, Any]]:
    if not (network := _network(folder, report)):
        return []
    measured, planned = (
        {row["name"]: row for row in detail.get(stage, {}).get("layers", ())}
        for stage in ("quantize", "compile")
    )
    rows = []
    for layer in network.layers:
        row: dict[str, Any] = {
            "name": layer.name,
            "kind": _kind(layer, network),
            "shape": network.shapes[layer.name],
            "activation_bits": layer.output and layer.output.bits,
            "measured": measured.get(layer.name, {}),
            "plan": planned.get(layer.name, {}),
        }
        if isinstance(layer, Conv):
            row |= {"weights": layer.weights.size, "macs": network.layer_macs(layer)}
            if network.input_format:
                row["weight_bits"] = int(unit_bits(layer.weights).max())
        rows.append(row)
    return rows


def _network(folder: Path, report: dict[str, Any]) -> Network | None:
    """The network that the run has taken furthest. A damaged file must not cost the page."""
    try:
        for stage, name in ("quantize", "quantized.onnx"), ("freeze", "frozen.onnx"):
            if report["stages"].get(stage, {}).get("passed"):
                from nearfab.core.onnx import read_onnx

                return read_onnx(folder / name)
        if (recipe := folder / "architecture.toml").exists() and (data := report.get("data")):
            from nearfab.core.recipe import load_recipe

            return load_recipe(str(recipe)).network(tuple(data["shape"]), len(data["classes"]))
    except BadInput:
        pass
    return None


def _kind(layer: Layer, network: Network) -> str:
    match layer:
        case Conv():
            shape = network.shapes[layer.inputs[0]]
            grouping = "depthwise " if layer.groups == shape[2] else "grouped "
            conv = f"{grouping * (layer.groups > 1)}conv {_window(layer.window)}"
            words = ["dense" if layer.is_dense(shape) else conv]
        case Pool():
            words = [f"{layer.kind} pool {_window(layer.window)}"]
        case Add():
            words = [" + ".join(layer.inputs)]
        case Concat():
            words = [f"concatenation of {' and '.join(layer.inputs)}"]
        case Product():
            words = [" x ".join(layer.inputs)]
        case Table():
            words = [f"{layer.function.name} table"]
        case _:
            assert_never(layer)
    if (activation := layer.activation) != LINEAR:
        words.append(
            "leaky ReLU" if activation.slope else "clipped ReLU" if activation.ceiling else "ReLU"
        )
    return ", ".join(words)


def _window(window: Window) -> str:
    stride = f", stride {format_shape(window.stride)}" * (
        window.stride not in ((1, 1), window.kernel)
    )
    return format_shape(window.kernel) + stride + ", padded" * any(window.pads)
