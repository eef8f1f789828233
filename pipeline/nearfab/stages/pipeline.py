"""Which stages a run goes through."""

import importlib
from dataclasses import replace
from typing import Literal, get_args

from nearfab.core.errors import BadInput
from nearfab.runner.run import Run
from nearfab.runner.stage import Pipeline, Stage
from nearfab.stages import data, imported
from nearfab.stages.certainty import with_calibration
from nearfab.stages.hardware_gate import check_hardware
from nearfab.stages.known_faults import known_faults

StageName = Literal[
    "estimate", "train", "freeze", "quantize", "compile", "bitstream", "device-test"
]
STAGE_NAMES: tuple[StageName, ...] = get_args(StageName)
_ENTRY = {"estimate": 0, "recipe": 1, "keras": 2, "onnx": 2, "tflite": 2, "qonnx": 3}


def stages_of(run: Run) -> list[Stage]:
    steps = [data.STAGE]
    if run.model_kind == "recipe" and not run.architecture_is_users:
        steps.append(imported.RECIPE)
    last = STAGE_NAMES.index("bitstream") if run.board.hls_only else len(STAGE_NAMES)
    for name in STAGE_NAMES[_ENTRY[run.model_kind] : last + 1]:
        steps.append(_quantize(run) if name == "quantize" else _stage(name))
    return steps


def _last_of(run: Run, asked: str | None) -> str:
    if not run.board.hls_only:
        return asked or "device-test"
    if asked == "device-test":
        raise BadInput(
            f"{run.board.name} is HLS-only, so there is no device to test. Use "
            "`nearfab run`, which ends at compile, or another --board."
        )
    return asked or "compile"


def _stage(name: str) -> Stage:
    return importlib.import_module(f"nearfab.stages.{name.replace('-', '_')}").STAGE


def _quantize(run: Run) -> Stage:
    """Hardware begins here, so this is where a model that cannot be built is turned away."""
    stage = with_calibration(imported.quantize_stage(run, _stage("quantize")))

    def check(run: Run) -> None:
        check_hardware(run)
        stage.check(run)

    return replace(stage, check=check)


PIPELINE = Pipeline(STAGE_NAMES, stages_of, _last_of, known_faults)
