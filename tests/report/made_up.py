"""A run folder with made-up figures, laid out as the stages record theirs."""

import json
from functools import cache

import numpy as np

from nearfab.accelerator.planner import find_plan
from nearfab.accelerator.sketch import sketch
from nearfab.core.board import load_board
from nearfab.core.onnx import write_onnx
from nearfab.core.preparation import Preparation
from nearfab.core.settings import Settings
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.data import LoadedDataset
from nearfab.estimate import estimate
from nearfab.estimate.explain import explain
from nearfab.report.figures import add_derived_figures
from tests.synthetic import make_dataset

STAGES = ("estimate", "train", "freeze", "quantize", "compile", "bitstream", "device-test")
SECTIONS = {"network": "estimate", "firmware": "bitstream", "device": "device-test"}
AWKWARD = '<b>&"é'


@cache
def design():
    chip, settings = load_board("icebreaker").chip, Settings()
    found = estimate(make_dataset(), chip, settings.estimate, 0)
    network = sketch(found.chosen.network, 4, 8)
    return found, network, find_plan(network, chip, settings.firmware)


def with_shared_engine(folder):
    _, network, _ = design()
    plan = find_plan(network, load_board("icebreaker").chip, FirmwareSettings(style="shared"))
    paths = folder / "report.json", folder / ".nearfab" / "detail.json"
    report, detail = (json.loads(path.read_text()) for path in paths)
    report["firmware"] |= {"style": "shared", "style_reason": plan.reason}
    report["firmware"] |= {"interval_cycles": plan.interval_cycles, "multipliers": plan.multipliers}
    detail["compile"]["layers"] = [vars(layer) for layer in plan.layers]
    for path, content in zip(paths, (report, detail), strict=True):
        path.write_text(json.dumps(content))
    return plan


def make_run(folder, classes=2, last="device-test", failure=None, shape=(8, 8, 1), epochs=12):
    """Every fifth test image is taken for the next class."""
    found, network, plan = design()
    splits = make_dataset(shape, classes, test=10 * classes + 1)
    names = (AWKWARD, *(f"{'a very long name ' * (at % 4)}{at}" for at in range(1, classes)))
    labels = splits.test.labels
    files = [f"{AWKWARD}/{at}.png" for at in range(len(labels))]
    dataset = LoadedDataset(
        names,
        splits.train,
        splits.validation,
        splits.test,
        Preparation(shape),
        files,
        "",
        [AWKWARD],
    )
    dataset.save(folder / ".nearfab" / "dataset")
    found.recipe.save(folder / "architecture.toml")
    write_onnx(found.chosen.network, folder / "frozen.onnx")
    write_onnx(network, folder / "quantized.onnx")

    predictions = ((labels + (np.arange(len(labels)) % 5 == 0)) % classes).tolist()
    history = [
        {
            **{"loss": 1 / epoch, "validation_loss": float("nan") if epoch == 3 else 1.3 / epoch},
            **{"accuracy": 1 - 0.5 / epoch, "validation_accuracy": 0.95 - 0.4 / epoch},
            **{"companions": {"conv1": 0.5}, "gradients": {"conv1": 0.01 / epoch, "dense": 0}},
        }
        for epoch in range(1, epochs + 1)
    ]
    rows = [vars(layer) | {"folding": dict(layer.folding)} for layer in plan.layers]
    errors = [{"name": layer.name, "error": 0.043} for layer in network.layers]
    detail = {
        "estimate": explain(found),
        "train": {"history": history, "kept_epoch": epochs, "predictions": predictions},
        "freeze": {"predictions": predictions},
        "quantize": {"predictions": predictions, "layers": errors},
        "compile": {"layers": rows},
        "bitstream": {
            "used": {"luts": 4321, "dsps": 8, "brams": 0},
            "available": {"luts": 5280, "dsps": 8, "brams": 0},
        },
    }
    done = STAGES[: STAGES.index(last) + 1]
    stages = {
        name: {
            "passed": True,
            "seconds": 9.0**at / 9,
            "summary": f"{name} in words",
            "device": "CPU",
        }
        | {"accuracy": 0.9 + at / 1000, "images": len(labels)}
        | ({"mismatches": 0} if name in ("compile", "device-test") else {})
        for at, name in enumerate(done)
    }
    stages.get("bitstream", {}).pop("accuracy", None)
    if failure:
        done, stages[last] = done[:-1], {"passed": False, "seconds": 1, "message": failure}
    sections = {
        "network": {"weights": network.weight_count, "macs": network.macs},
        "firmware": {"board": "icebreaker", "clock_mhz": 48.0, "frames_per_second": 12345.6}
        | {"interval_cycles": max(row["cycles"] for row in rows), "latency_cycles": 999},
        "device": {"simulated": True, "subject": "a simulated board"}
        | {"baud": 3_000_000, "link_frames_per_second": 345.6},
    }
    report = {
        "format": 1,
        "passed": not failure,
        "run": {"version": "0", "settings": {"data.source": "/" + "long" * 40 + AWKWARD}},
        "stages": stages,
        "data": dataset.detail,
    } | {name: section for name, section in sections.items() if SECTIONS[name] in done}
    add_derived_figures(report)
    (folder / "report.json").write_text(json.dumps(report))
    kept = {name: entry for name, entry in detail.items() if name in done}
    (folder / ".nearfab" / "detail.json").write_text(json.dumps(kept))
    return folder
