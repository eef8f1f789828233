"""The charts of the estimate and of training, from what those stages recorded."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from nearfab.report.chart import Chart, Values, axis, counting, percent


def units(level: dict[str, Any]) -> Chart:
    curve, threshold = level["units_curve"], level["threshold"]
    return Chart(
        "False neighbours by units",
        "units",
        counting(len(curve)),
        axis([0], curve, [threshold], label=percent),
        range(1, len(curve) + 1),
        {"": curve},
        mark=(level["units"], f"{level['units']} units"),
        level=threshold and (threshold, f"threshold {percent(threshold)}"),
    )


def sizes(tried: list[dict[str, Any]]) -> Chart:
    """False labels by the side of a square of as many pixels."""
    sides = [math.sqrt(math.prod(each["size"])) for each in tried]
    shares = [each["false_labels"] for each in tried]
    at = next(at for at, each in enumerate(tried) if each["chosen"])
    mark = sides[at], "x".join(map(str, tried[at]["size"]))
    x, y = axis(sides), axis([0], shares, label=percent)
    return Chart("False labels by image size", "pixels a side", x, y, sides, {"": shares}, mark)


def cuts(start: dict[str, Any]) -> Chart:
    """False labels by the depth of the cut, for each stride of the first conv."""
    layers = list(dict.fromkeys(cut["layer"] for cut in start["cuts"]))
    series: dict[str, list[float | None]] = {}
    mark = None
    for cut in start["cuts"]:
        at, name = layers.index(cut["layer"]), f"first stride {cut['stem_stride']}"
        line = series.setdefault(
            name + ", past the budget" * (not cut["fits"]), [None] * len(layers)
        )
        line[at] = cut["false_labels"]
        mark = (at + 1, cut["layer"]) if cut["chosen"] else mark
    x, y = counting(len(layers)), axis([0, start["untrained"]], *series.values(), label=percent)
    level, depths = (start["untrained"], "untrained features"), range(1, len(layers) + 1)
    return Chart("False labels by the backbone's depth", "cut", x, y, depths, series, mark, level)


def pilots(trained: list[tuple[int, float]]) -> Chart:
    macs, accuracies = [each / 1e6 for each, _ in trained], [each for _, each in trained]
    x, y = axis([0], macs), axis(accuracies, label=percent)
    return Chart("Validation accuracy of pilots", "million MACs", x, y, macs, {"": accuracies})


def bound(recorded: dict[str, Any]) -> Chart:
    """Up to a million samples; past that the curves plunge together."""
    powers = [math.log10(count) for count in recorded["samples"] if count <= 1e6]
    series = {
        f"{units} units" + " (chosen)" * (int(units) == recorded["units"]): logs[: len(powers)]
        for units, logs in sorted(recorded["log10"].items(), key=lambda item: int(item[0]))
    }
    x, y = axis(powers, label=_power, step=1), axis([0], *series.values(), label=_power)
    return Chart("The FNN paper's bound", "training samples", x, y, powers, series)


def training(recorded: dict[str, Any]) -> list[Chart]:
    history, kept = recorded["history"], recorded["kept_epoch"]

    def chart(title: str, series: Mapping[str, Values], label: Callable[[float], str]) -> Chart:
        y, epochs = axis(*series.values(), label=label), range(1, len(history) + 1)
        return Chart(title, "epoch", counting(len(history)), y, epochs, series, (kept, "kept"))

    def both(key: str) -> dict[str, Values]:
        names = {"validation": f"validation_{key}", "training": key}
        return {name: [epoch[field] for epoch in history] for name, field in names.items()}

    def by_layer(key: str) -> dict[str, list[Any]]:
        return {layer: [epoch[key].get(layer) for epoch in history] for layer in history[0][key]}

    charts = [
        chart("Accuracy", both("accuracy"), percent),
        chart("Loss", both("loss"), "{:g}".format),
    ]
    if companions := by_layer("companions"):
        charts.append(chart("Accuracy of the companion heads", companions, percent))
    if gradients := by_layer("gradients"):
        logs = {
            layer: [math.log10(size) if size else None for size in sizes]
            for layer, sizes in gradients.items()
        }
        charts.append(chart("Gradient size (RMS, log scale)", logs, lambda p: f"{10**p:.2g}"))
    return charts


def _power(exponent: float) -> str:
    raised = str(round(exponent)).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    return "1" if exponent == 0 else f"10{raised}"
