"""Stages that cost nothing, with the real ones' names, properties and dependencies."""

from dataclasses import replace

from nearfab.runner.hashing import digest
from nearfab.stages.pipeline import _stage as real_stage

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
        self.gates = {}
        self.checks = {}

    def stage(self, name):
        files, depends = _STAGES[name]

        def build(job):
            self.built.append(name)
            content = RECIPE.format(units=4) if name == "estimate" else digest(depends(job.run))
            for file in files:
                (job.out / file).parent.mkdir(exist_ok=True)
                (job.out / file).write_text(content)

        return replace(
            real_stage(name),
            depends=depends,
            build=build,
            gate=lambda job: self.gates.get(name, lambda job: None)(job),
            check=lambda run: self.checks.get(name, lambda run: None)(run),
        )
