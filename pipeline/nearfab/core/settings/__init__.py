"""Every setting, one module for each section."""

import difflib
from typing import Any

from pydantic import Field

from nearfab.core.errors import BadInput
from nearfab.core.settings.answer import AnswerSettings
from nearfab.core.settings.data import DataSettings
from nearfab.core.settings.device import DeviceSettings
from nearfab.core.settings.estimate import EstimateSettings
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.core.settings.quantize import QuantizeSettings
from nearfab.core.settings.section import Section
from nearfab.core.settings.train import TrainSettings


class Settings(Section):
    data: DataSettings = DataSettings()
    estimate: EstimateSettings = EstimateSettings()
    train: TrainSettings = TrainSettings()
    quantize: QuantizeSettings = QuantizeSettings()
    answer: AnswerSettings = AnswerSettings()
    firmware: FirmwareSettings = FirmwareSettings()
    device: DeviceSettings = DeviceSettings()


class Config(Settings):
    """All that a config file or --set can say."""

    model: str = Field("estimate", min_length=1)
    """A recipe's name or .toml file, a .keras, .h5, .onnx or .tflite model, or "estimate"."""
    board: str = Field("icebreaker", min_length=1)
    """A board's name or .toml file."""
    seed: int = Field(0, ge=0, lt=2**31)
    """Seeds the split of the data, the estimator and training."""


def require_known(tree: dict[str, Any], source: str) -> None:
    """Refuses an unknown name, and looks for the one that was meant in every section."""
    sections = {name: type(section) for name, section in Settings()}
    known = [f"{name}.{field}" for name, kind in sections.items() for field in kind.model_fields]
    known += [name for name in Config.model_fields if name not in sections]
    for key, value in tree.items():
        if key in sections and not isinstance(value, dict):
            raise BadInput(f"{source}: {key} is a section; its settings are {key}.NAME.")
        for name in [f"{key}.{field}" for field in value] if isinstance(value, dict) else [key]:
            if name not in known:
                same = [k for k in known if k.endswith("." + name.rpartition(".")[2])]
                close = difflib.get_close_matches(
                    name, same or known, n=1, cutoff=0 if same else 0.6
                )
                hint = f"did you mean {close[0]}?" if close else "`nearfab settings` lists them."
                raise BadInput(f"{source}: there is no setting {name}; {hint}")
