"""Finds a backbone's files in a folder, or on the Hugging Face hub, and checks their hash."""

import hashlib
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nearfab.core.errors import BadInput

log = logging.getLogger(__name__)

WEIGHTS, CONFIG, CARD = "model.safetensors", "config.json", "README.md"
MAX_BYTES = 1 << 29

DEFAULT_BACKBONE = "timm/mobilenetv3_small_100.lamb_in1k"
_KNOWN = {
    DEFAULT_BACKBONE: (
        "76b303ec28c466e9df37f4745dfb7aef20ab87ae",
        "46d2c063b18125884c48937afa4c49e18128869e52e8db96df48bf0a4d7ff697",
    ),
    "timm/mobilenetv3_large_100.ra_in1k": (
        "96f46a1c52932f27492dff66c72378eb99b443a7",
        "f425af34cc1cead2b5d6211f789a1f30b94835dc32f9c0fcc5a916e4fd2dde85",
    ),
    "timm/mobilenetv2_100.ra_in1k": (
        "5afa12513b048c79b9147a5d210e9bdc50035481",
        "55ea4fb3a96010b933710ebf44fc965b070d5cd054d3f35e44f2d1320b4a714e",
    ),
    "timm/mobilenetv4_conv_small.e2400_r224_in1k": (
        "331fb803779522b685cf942e15f914fb6741c1eb",
        "7a7102ec18f62bbfb555b6fe829bbb5af749516b84174926c29ffdfdfc03aec4",
    ),
    "timm/resnet18.a1_in1k": (
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    ),
}
"""The revisions that nearfab was measured with, and the SHA-256 of their weights."""
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CARD_CHARACTERS = 1 << 16


class Unreachable(BadInput):
    """The hub did not give the files, and they are not in its cache."""


class Refused(Unreachable):
    """The hub answered that it has no such files for us."""


@dataclass(frozen=True)
class Files:
    weights: Path
    config: Path
    sha256: str
    """Of the weights."""
    licence: str | None
    """As the model card states it."""


def locate(source: str, sha256: str | None = None) -> Files:
    """A hub name is downloaded once, to the hub's own cache."""
    if Path(source).is_dir():
        folder, published = Path(source), None
    elif _HUB_NAME.fullmatch(source):
        folder, published = _from_hub(source)
    else:
        raise BadInput(
            f"The pretrained network {source!r} is neither a folder nor a name on the Hugging "
            f"Face hub, such as {DEFAULT_BACKBONE}."
        )
    for name in WEIGHTS, CONFIG:
        if not (folder / name).is_file():
            raise BadInput(
                f"{folder} has no {name}. A pretrained network needs {WEIGHTS} and {CONFIG}, as "
                "timm saves them. Files in PyTorch's own format can run code, and are not read."
            )
    weights = folder / WEIGHTS
    _require_small(source, weights.stat().st_size)
    with weights.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if published not in (None, found):
        raise BadInput(
            f"The download of {source} is damaged: its SHA-256 is {found}, not {published}. "
            f"Delete {weights.resolve()} to have it downloaded again."
        )
    if sha256 not in (None, found):
        raise BadInput(
            f"The weights of {source} have SHA-256 {found}, but the recipe was made for {sha256}. "
            "Put those back, or delete the recipe's sha256 line to accept these."
        )
    return Files(weights, folder / CONFIG, found, _licence(folder / CARD))


def _from_hub(name: str) -> tuple[Path, str | None]:
    """The folder in the cache, and the hash that its weights should have."""
    import huggingface_hub as hub
    from huggingface_hub import constants
    from huggingface_hub.errors import HFValidationError, RemoteEntryNotFoundError

    # Otherwise the client tells the hub what else this machine has and runs.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    revision, sha256 = _KNOWN.get(name, (None, None))
    try:
        cached = [hub.try_to_load_from_cache(name, f, revision=revision) for f in (WEIGHTS, CONFIG)]
    except HFValidationError as error:
        raise BadInput(f"{name!r} is no name on the Hugging Face hub: {error}") from None
    if isinstance(cached[0], str) and isinstance(cached[1], str):
        return Path(cached[0]).parent, sha256 or _hash_in(Path(cached[0]).resolve().name)
    try:
        about = hub.get_hf_file_metadata(hub.hf_hub_url(name, WEIGHTS, revision=revision))
        _require_small(name, about.size or 0)
        megabytes = (about.size or 0) / 1e6
        log.info("Downloading %s (%.0f MB) from the Hugging Face hub, once.", name, megabytes)
        hub.hf_hub_download(name, CONFIG, revision=revision)
        with suppress(RemoteEntryNotFoundError):
            hub.hf_hub_download(name, CARD, revision=revision)
        weights = hub.hf_hub_download(name, WEIGHTS, revision=revision)
    except BadInput:
        raise
    except Exception as error:  # The hub's client passes on those of whatever transport it uses.
        reason = (str(error) or repr(error)).splitlines()[0].rstrip(".")
        status = getattr(getattr(error, "response", None), "status_code", None)
        kind = Refused if status in (401, 403, 404) else Unreachable
        raise kind(f"Cannot download {name} from the Hugging Face hub: {reason}.") from None
    return Path(weights).parent, sha256 or _hash_in(about.etag or "")


def _hash_in(tag: str) -> str | None:
    """The hub tags a large file with its SHA-256, and the cache names the file after the tag."""
    return tag if re.fullmatch("[0-9a-f]{64}", tag) else None


def _require_small(source: str, size: int) -> None:
    if size > MAX_BYTES:
        raise BadInput(
            f"The weights of {source} take {size:,} bytes, past the limit of {MAX_BYTES:,}."
        )


def _licence(card: Path) -> str | None:
    if not card.is_file():
        return None
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        front = re.match(r"---\n(.*?)\n---", file.read(_CARD_CHARACTERS), re.DOTALL)
    stated = front and re.search(r"^license:\s*(?:- )?['\"]?([\w.+-]+)", front[1], re.MULTILINE)
    return stated[1] if stated else None
