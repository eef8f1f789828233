"""The estimate's evidence and reasons, as plain values for the report."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nearfab.core.network import format_shape
from nearfab.core.recipe import Conv, Pool, Recipe
from nearfab.estimate.budget import Candidate
from nearfab.estimate.choose import Estimate
from nearfab.estimate.pretrained import Start, fine_tuned_share
from nearfab.estimate.rule import Array
from nearfab.estimate.survey import UNITS_LEVEL, Level


def log10_bound(units: int, samples: ArrayLike, a: float = 1e-10, error: float = 0.05) -> Array:
    """The paper's bound 2 (a n²)^k exp(-n error / 4) on missing the true risk by over `error`."""
    n = np.asarray(samples, dtype=np.float64)
    return (math.log(2) + units * np.log(a * n**2) - n * error / 4) / math.log(10)


def describe(recipe: Recipe) -> str:
    """The layers in one line: "conv 8@3x3, pool 2x2, dense"."""
    if recipe.pretrained:
        stem, last = recipe.layers[0], recipe.layers[-3].name
        doubled = ", first stride 1" * (isinstance(stem, Conv) and stem.stride == (1, 1))
        return f"{recipe.pretrained.source} up to {last}{doubled}, global average, dense"
    words = []
    for step in recipe.layers:
        if isinstance(step, Conv):
            stride = f" stride {format_shape(step.stride)}" * (step.stride != (1, 1))
            padded = " padded" * (step.padding == "same")
            kind = "depthwise" if 1 < step.groups == step.units else "conv"
            words.append(f"{kind} {step.units}@{format_shape(step.kernel)}{stride}{padded}")
        elif isinstance(step, Pool) and step.size != "global":
            words.append(f"pool {format_shape(step.size)}")
        elif isinstance(step, Pool):
            words.append(f"global {step.kind}")
        else:
            words.append(step.type)
    return ", ".join(words)


def explain(estimate: Estimate) -> dict[str, Any]:
    survey = estimate.survey
    units = sum(conv.units for conv in estimate.chosen.network.convs[:-1])
    samples = np.geomspace(1e4, 1e7, 61).round()
    places = ["pixels", *(f"level {n}" for n in range(1, len(survey.false_labels))), "no position"]
    shares = [*survey.false_labels, survey.false_labels_anywhere]
    false_labels = dict(zip(places, shares, strict=True))
    if survey.false_labels_at_peaks < 1:
        false_labels["peaks of detail"] = survey.false_labels_at_peaks
    return {
        "levels": [_level(level) for level in survey.levels],
        "false_labels": false_labels,
        "difficulty": survey.difficulty,
        "sample": len(estimate.sample),
        "pilots": estimate.candidates[0].pilots,
        "reasons": _reasons(estimate),
        "start": _start(estimate.start) if estimate.start else None,
        "candidates": [
            _candidate(rank, each) | {"chosen": each is estimate.chosen}
            for rank, each in enumerate(estimate.candidates, 1)
        ],
        "bound": {
            "samples": samples.tolist(),
            "units": units,
            "log10": {str(k): log10_bound(k, samples).tolist() for k in (10, 50, 100, 250, units)},
        },
    }


def _start(start: Start) -> dict[str, Any]:
    cuts = [
        {
            "layer": cut.layer,
            "stem_stride": cut.stem_stride,
            "macs": cut.network.macs,
            "false_labels": cut.false_labels,
            "fits": cut in start.affordable,
            "chosen": cut is start.chosen,
        }
        for cut in start.cuts
    ]
    return {**start.backbone.credit, "untrained": start.untrained, "cuts": cuts}


def _start_reasons(start: Start) -> list[str]:
    source, chosen, rate = start.backbone.source, start.chosen, start.budget.frames_per_second
    fitting = [cut.false_labels for cut in start.affordable]
    if not fitting:
        return [f"Pretrained start: no cut of {source} keeps the budget at {rate:g} frames/s."]
    found = (
        f"Pretrained start: untrained features leave {start.untrained:.1%} false labels, and the "
        f"best cut of {source} that reaches {rate:g} frames/s leaves {min(fitting):.1%}."
    )
    if not chosen:
        return [f"{found} That is not clearly fewer, so a small network is trained from scratch."]
    share = fine_tuned_share(chosen, start.chance)
    return [
        found,
        f"Cut: {chosen.layer} is the cheapest within a point of that, at {chosen.false_labels:.1%}."
        + " The first conv does not stride, so later layers see the image twice as large."
        * (chosen.stem_stride == 1),
        f"Fine-tuning: chance would give {start.chance:.0%} false labels. The nearer to that the "
        f"cut is, the more of it trains: here the last {share:.0%} of its layers.",
    ]


def _level(level: Level) -> dict[str, Any]:
    return {
        "mask_map": level.mask_map.round(4).tolist(),
        "mask": list(level.mask),
        "votes": [list(mask) for mask in level.votes],
        "units_curve": level.units_curve.round(4).tolist(),
        "units": level.units,
        "threshold": None if level.votes else UNITS_LEVEL,
    }


def _candidate(rank: int, candidate: Candidate) -> dict[str, Any]:
    assert candidate.plan
    return {
        "rank": rank,
        "layers": describe(candidate.recipe),
        "weights": candidate.network.weight_count,
        "macs": candidate.network.macs,
        "frames_per_second": round(candidate.plan.frames_per_second),
        "reason": candidate.reason,
    }


def _reasons(estimate: Estimate) -> list[str]:
    survey, network = estimate.survey, estimate.chosen.network
    reasons = _start_reasons(estimate.start) if estimate.start else []
    if estimate.recipe.pretrained:
        return reasons
    for number, level in enumerate(survey.levels, 1):
        mask, false = format_shape(level.mask), level.mask_map[level.mask[0] - 1, level.mask[1] - 1]
        choice = "has the most votes" if level.votes else "is the knee of the map"
        reasons.append(
            f"Level {number}: {mask} {choice}, with {false:.1%} false neighbours against "
            f"{level.mask_map.max():.0%} at worst. Projecting its patches onto {level.units} units "
            f"leaves {level.units_curve[level.units - 1]:.1%} false."
        )
    if survey.levels[0].votes:
        return [*reasons, f"The network is {estimate.chosen.reason}."]
    return [
        *reasons,
        f"Size: at best, {survey.difficulty * survey.chance:.1%} of images have a neighbour of "
        f"another class. The network is {estimate.chosen.reason}.",
        f"Depth and pooling: {len(network.convs) - 1} convs suit that size. Pools shrink the maps "
        "between levels, and widths grow to keep the levels' work about even.",
        f"Blocks: {_blocks(estimate)}",
        f"Head: {_head(estimate)}",
    ]


def _blocks(estimate: Estimate) -> str:
    if not estimate.survey.is_hard:
        return "plain convs and pools. On a task this easy, other blocks have little to add."
    return (
        "of plain, strided, depthwise-separable and residual ones, the first candidate's give the "
        "most capacity that either style of core runs at the rate."
    )


def _head(estimate: Estimate) -> str:
    survey, last = estimate.survey, estimate.recipe.layers[-2]
    pool = last.kind if isinstance(last, Pool) and last.size == "global" else None
    if survey.sees_a_mark and pool == "max":
        return (
            f"the strongest edges and spots alone leave {survey.false_labels_at_peaks:.1%} false "
            "labels. The class lies in a small mark, which a global max finds wherever it is."
        )
    positions = math.prod(estimate.chosen.network.convs[-1].window.kernel)
    reads = f"a global {pool}" if pool else f"{positions} position{'s' * (positions > 1)}"
    return (
        f"ignoring position takes false labels from {np.mean(survey.false_labels):.1%} to "
        f"{survey.false_labels_anywhere:.1%}. Weighing that against its weights, the classifier "
        f"reads {reads}."
    )
