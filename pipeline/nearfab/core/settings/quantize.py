"""How far to compress, and what the result must reach."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from nearfab.core.settings.section import Section

MIN_BITS, MAX_BITS = 2, 8
_USUAL_LOSS, _ERROR_GROWTH = 0.15, 0.1
_DRIFT_TOLERANCE, _LEAST_DRIFT_LIMIT = 3.0, 0.1
Bits = Annotated[int, Field(ge=MIN_BITS, le=MAX_BITS)]
Share = Annotated[float, Field(ge=0, lt=1)]


class LayerSettings(Section):
    weight_bits: Bits | None = None
    """Fixes the width of weights, which is otherwise chosen for each layer."""
    activation_bits: Bits | None = None
    """Fixes the width of outputs, which is otherwise chosen for each layer."""
    sparsity: Share | None = None
    """Prune this share of the weights to zero."""
    prune_channels: Share | None = None
    """Remove this share of the channels. By default they go only if unused, or to meet a goal."""


class QuantizeSettings(LayerSettings):
    layers: dict[str, LayerSettings] = Field(default_factory=dict)
    """The four settings above for single layers, by name: `quantize.layers.conv1.weight_bits`."""
    max_loss: float = Field(_USUAL_LOSS, ge=0, le=100)
    """Points of validation accuracy that may be lost against the frozen model."""
    min_accuracy: float | None = Field(None, ge=0, le=1)
    """A goal: the share of validation images that the integer model must get right."""
    max_weight_bytes: PositiveInt | None = None
    """A goal: the most bytes that the packed weights may take."""
    method: Literal["auto", "post-training", "training"] = "auto"
    """Whether to fine-tune. "auto" does when quantizing without it would cost accuracy or speed."""
    steps: PositiveInt | None = None
    """Batches of 64 images to fine-tune on. The default is 50 epochs, kept within 400 to 4,000."""
    attempts: PositiveInt = 3
    """How many sets of widths to try, each wider than the last, before the stage fails."""

    def by_layer(self, setting: str, names: list[str]) -> dict[str, Any]:
        """One of the per-layer settings, where it is set. The general value goes to `names`."""
        values = dict.fromkeys(names, getattr(self, setting))
        for name, layer in self.layers.items():
            if (own := getattr(layer, setting)) is not None:
                values[name] = own
        return {name: value for name, value in values.items() if value is not None}

    @property
    def drift_limit(self) -> float:
        """Drift is only a forecast of loss, so the gate lets it reach a multiple of `max_loss`."""
        return max(self.max_loss * _DRIFT_TOLERANCE, _LEAST_DRIFT_LIMIT)

    def drift_limit_at(self, error_rate: float) -> float:
        """The usual loss suits a model that seldom errs. For one that often does, drift may also
        reach a share of its error rate, unless less than the usual loss was asked for."""
        growth = _ERROR_GROWTH if self.max_loss >= _USUAL_LOSS else 0
        return max(self.drift_limit, 100 * error_rate * growth)

    @property
    def narrowest_bits(self) -> tuple[int, int]:
        """The least that weights and activations can be given."""
        every = [self, *self.layers.values()]
        return (
            min(each.weight_bits or self.weight_bits or MIN_BITS for each in every),
            min(each.activation_bits or self.activation_bits or MIN_BITS for each in every),
        )
