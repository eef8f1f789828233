"""Readings of report.json that the terminal and the pages share."""

from typing import Any

Report = dict[str, Any]
_MODELS = ("quantize", "freeze", "train")
"""The stages that score the whole test split, the nearest to the hardware first."""


def add_derived_figures(report: Report) -> None:
    """Figures that follow from several stages' own, or that earlier versions did not record."""
    firmware = report.get("firmware", {})
    if "latency_cycles" in firmware:
        firmware.setdefault("style", "streaming")
        if clock := clock_mhz(firmware):
            firmware["latency_ms"] = firmware["latency_cycles"] / clock / 1e3


def scored_stage(report: Report) -> str | None:
    """The stage whose accuracy is the run's."""
    stages = report["stages"]
    return next(
        (name for name in _MODELS if stages.get(name, {}).get("accuracy") is not None), None
    )


def clock_mhz(firmware: dict[str, Any]) -> float | None:
    """The bitstream's clock, or until there is one, the clock that the core was planned for."""
    return firmware.get("clock_mhz") or firmware.get("planned_clock_mhz")


def core_rate(firmware: dict[str, Any]) -> float | None:
    """Frames a second, at `clock_mhz`."""
    clock, interval = clock_mhz(firmware), firmware.get("interval_cycles")
    return firmware.get("frames_per_second") or (clock and interval and clock * 1e6 / interval)


def shown_accuracy(figures: dict[str, Any], name: str = "accuracy") -> float | None:
    """None for a stage that checks agreement: on its few images, accuracy would seem to move."""
    return None if "mismatches" in figures else figures.get(name)


def agreement(figures: dict[str, Any]) -> str:
    """With the integer reference, in every logit."""
    if (wrong := figures.get("mismatches")) is None:
        return ""
    if wrong:
        return f"{wrong:,} differ" if wrong > 1 else "1 differs"
    return "exact" if figures["passed"] else ""


def has_uneven_classes(report: Report) -> bool:
    return any(figures.get("uneven_classes") for figures in report["stages"].values())


def significant(value: float) -> str:
    """Three digits at least, and never an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{float(f'{value:.3g}'):f}".rstrip("0").rstrip(".")
