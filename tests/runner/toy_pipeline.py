"""Stages that cost nothing, with the real ones' names, properties and dependencies."""

import json
from dataclasses import replace
from pathlib import Path

from nearfab.runner.hashing import digest
from nearfab.stages.pipeline import STAGE_NAMES
from nearfab.stages.pipeline import _stage as real_stage

ALL = list(STAGE_NAMES)
OUT = Path("build/default")
RECIPE = """\
format = 1

[[layers]]
type = "dense"
units = {units}

[[layers]]
type = "dense"
"""

_STAGES = {
    "estimate": (("architecture.toml",), lambda run: [run.digest("dataset"), run.board]),
    "train": (
        ("model.keras",),
        lambda run: [run.digest("dataset"), run.recipe, run.settings.train],
    ),
    "freeze": (("frozen.onnx",), lambda run: run.digest("model.keras")),
    "quantize": (
        ("quantized.onnx",),
        lambda run: [run.digest("frozen.onnx"), run.settings.quantize],
    ),
    "compile": (
        ("hls/project.cpp", "rtl/core.v"),
        lambda run: [run.digest("quantized.onnx"), run.board, run.settings.firmware],
    ),
    "bitstream": (("bitstream/top.bin",), lambda run: [run.digest("rtl"), run.board]),
    "device-test": ((), lambda run: [run.digest("bitstream"), run.port]),
}


class ToyPipeline:
    def __init__(self):
        self.built = []
        self.judged = []
        self.gates = {}
        self.checks = {}

    def stage(self, name):
        files, depends = _STAGES[name]

        def inputs(run):
            """Like a real build, this one does not read the gates' settings."""
            train = run.settings.train.model_copy(update={"min_accuracy": None})
            firmware = run.settings.firmware.model_copy(update={"rtl_images": 1})
            settings = run.settings.model_copy(update={"train": train, "firmware": firmware})
            return depends(replace(run, settings=settings))

        def build(job):
            self.built.append(name)
            content = RECIPE.format(units=4) if name == "estimate" else digest(inputs(job.run))
            for file in files:
                (job.out / file).parent.mkdir(exist_ok=True)
                (job.out / file).write_text(content)

        def gate(job):
            self.judged.append(name)
            self.gates.get(name, lambda job: None)(job)

        return replace(
            real_stage(name),
            depends=depends,
            build=build,
            gate=gate,
            check=lambda run: self.checks.get(name, lambda run: None)(run),
        )


def visible(folder=OUT):
    files = (path for path in folder.rglob("*") if path.is_file() and ".nearfab" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def artifacts_in(folder=OUT):
    return {name: held for name, held in visible(folder).items() if not name.startswith("report.")}


def report():
    return json.loads((OUT / "report.json").read_text())


def raising(error):
    def hook(_):
        raise error

    return hook
