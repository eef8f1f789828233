"""How to train. A setting left unset follows the recipe's [train] table, and then the data."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nearfab.core.settings.section import Section


class Method(Section):
    """The settings that a recipe can carry too."""

    epochs: PositiveInt | None = None
    """Passes over the training images. Default: 3,500 / sqrt(their number), from 3 to 200."""
    batch_size: int | None = Field(None, ge=2)
    """Images in a step. The default is 32 to 128, by the number of images."""
    optimizer: Literal["muon", "adamw", "sgd"] | None = None
    """Muon (the default), AdamW, or SGD with Nesterov momentum of 0.9."""
    learning_rate: PositiveFloat | None = None
    """The peak of the schedule. The default follows the optimizer."""
    weight_decay: NonNegativeFloat | None = None
    """Each step shrinks every kernel by this times the learning rate."""
    loss: Literal["softmax", "hinge"] | None = None
    """Softmax cross-entropy (the default), or squared hinge (L2-SVM)."""
    label_smoothing: float | None = Field(None, ge=0, lt=1)
    """The share of a softmax target that is spread over all classes."""
    balance: float | None = Field(None, ge=0, le=1)
    """Draw images of rare classes more often: 0 as they come, 1 all classes alike. Default 0.5."""
    fine_tune: float | None = Field(None, ge=0, le=1)
    """The share of a pretrained start's layers that train, counted from the last. Default 1."""

    shift: float | None = Field(None, ge=0, le=0.5)
    """The largest random shift, as a share of each side. Default: to 0.075, if labels allow."""
    rotation: float | None = Field(None, ge=0, le=180)
    """The largest random rotation, in degrees. Default: up to 10, if labels allow."""
    zoom: float | None = Field(None, ge=0, le=0.5)
    """The largest random change of scale, as a share. Default: up to 0.1, if labels allow."""
    crop: float | None = Field(None, gt=0, le=1)
    """Crop at random, keeping at least this share of each side. Default: by evidence."""
    flip: Literal["none", "horizontal", "vertical", "both"] | None = None
    """Random mirroring. Default: "horizontal" where it is shown to keep labels, else "none"."""
    colour_noise: NonNegativeFloat | None = None
    """The deviation of AlexNet's noise along the principal components of colour; 0.1 is usual."""

    deep_supervision: bool | None = None
    """Train with a companion classifier on each hidden block. Off unless the recipe turns it on."""
    alpha: NonNegativeFloat | None = None
    """The weight of each companion's loss. Default 0.1."""
    alpha_decay: bool | None = None
    """Let alpha fall linearly to zero over the run (the default), instead of staying fixed."""
    gamma: NonNegativeFloat | None = None
    """A companion whose objective is below this stops pulling. A layer's `gamma` overrides it."""

    def over(self, fallback: "Method") -> Self:
        """These settings, with the unset ones taken from `fallback`."""
        unset = [name for name in Method.model_fields if getattr(self, name) is None]
        return self.model_copy(update={name: getattr(fallback, name) for name in unset})


class TrainSettings(Method):
    min_accuracy: float | None = Field(None, ge=0, le=1)
    """Fail unless validation accuracy reaches this share. It replaces the floor and class gates."""
    tune_rounds: NonNegativeInt = 0
    """Retrain up to this many times, growing, shrinking or regularising as the diagnosis says."""

    scaling: Literal["raw", "0..1", "-1..1", "imagenet", "caffe"] | None = None
    """What a trained model given with --model expects. Default: the data's own values, or an int8
    model's input range."""
    scaling_mean: float | tuple[float, ...] = 0.0
    """Subtracted after `scaling`: one number, or one for each channel."""
    scaling_std: PositiveFloat | tuple[PositiveFloat, ...] = 1.0
    """What the pixels are divided by after that."""
