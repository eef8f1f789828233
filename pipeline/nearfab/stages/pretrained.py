"""The backbone that a run's settings offer to the estimate, and its say in the image size."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from nearfab.runner.hashing import file_digest

if TYPE_CHECKING:
    from collections.abc import Iterable

    from nearfab.core.dataset import Split
    from nearfab.core.pretrained import Backbone
    from nearfab.core.sizes import Sizer, SizeTrial
    from nearfab.estimate.pretrained import Offer
    from nearfab.runner.run import Run

log = logging.getLogger(__name__)


def offer_of(run: Run, failures: list[str]) -> Offer | None:
    """If the backbone turns out to be out of reach, a sentence on that is added to `failures`."""
    from nearfab.core.pretrained import DEFAULT_BACKBONE, Refused, Unreachable, load_backbone
    from nearfab.estimate.pretrained import Offer

    settings = run.settings.estimate
    if run.model_kind != "estimate" or settings.pretrained == "off" or settings.strategy == "paper":
        return None
    is_required = settings.pretrained != "auto"

    def load() -> Backbone | None:
        try:
            return load_backbone(settings.pretrained if is_required else DEFAULT_BACKBONE)
        except Unreachable as error:
            if is_required and isinstance(error, Refused):
                raise
            failures.append(
                f"{error} The network is trained from scratch instead, which is less accurate on "
                "few photos. Run again with a new --out when the hub can be reached, or set "
                "estimate.pretrained to a folder that holds the backbone."
            )
            return None

    return Offer(load, is_required)


def sizer_of(run: Run) -> Sizer | None:
    """None where no backbone has a say."""
    if run.model_kind != "estimate":
        return None

    def sizer(usual: Split, samples: Iterable[Split], images: int, classes: int) -> list[SizeTrial]:
        from nearfab.estimate.budget import budget_of, goals_of
        from nearfab.estimate.pretrained import choose_size, may_help, start_budget

        offer, chip = offer_of(run, failures=[]), run.board.chip  # The estimate will tell of those.
        if not offer or not (offer.is_required or may_help(usual.images.shape[1:], images)):
            return []
        budget = start_budget(budget_of(run.settings.estimate, chip), goals_of(run.settings, chip))
        return choose_size(offer, usual, samples, classes, budget)

    return sizer


def folder_digest(run: Run) -> str | None:
    """For `depends`: the weights in a folder that the settings name. Losing them stales nothing."""
    folder = Path(run.settings.estimate.pretrained)
    if not folder.is_absolute():
        return None
    if (weights := folder / "model.safetensors").is_file():
        return file_digest(weights)
    record = run.record("estimate")
    return record.figures.get("pretrained", {}).get("sha256") if record else None
