"""Tiny backbones with random weights, saved as timm saves its own."""

import json

import numpy as np
from safetensors.numpy import save_file

from nearfab.core.dataset import Dataset, Split

MEAN, DEVIATION = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)


class Tensors(dict):
    def __init__(self):
        self.random = np.random.default_rng(0)

    def conv(self, key, norm, inputs, units, size=1):
        """Without a `norm` it has a bias. `inputs` is 1 for a depthwise conv."""
        spread = (2 / (inputs * size * size)) ** 0.5
        self[f"{key}.weight"] = self.random.normal(0, spread, (units, inputs, size, size))
        if not norm:
            self[f"{key}.bias"] = self.random.normal(0, 0.3, units)
            return
        self[f"{norm}.weight"] = self.random.choice([-1, 0.8, 1.2], units)
        self[f"{norm}.running_var"] = self.random.uniform(0.5, 1.5, units)
        for part in "bias", "running_mean":
            self[f"{norm}.{part}"] = self.random.normal(0, 0.2, units)

    def inverted_block(self, key, inputs, wide, units, excite=False):
        self.conv(f"{key}.conv_pw", f"{key}.bn1", inputs, wide)
        self.conv(f"{key}.conv_dw", f"{key}.bn2", 1, wide, 3)
        self.conv(f"{key}.conv_pwl", f"{key}.bn3", wide, units)
        if excite:
            self.conv(f"{key}.se.conv_reduce", None, wide, 4)
            self.conv(f"{key}.se.conv_expand", None, 4, wide)


def mobilenet():
    tensors = Tensors()
    tensors.conv("conv_stem", "bn1", 3, 8, 3)
    tensors.conv("blocks.0.0.conv_dw", "blocks.0.0.bn1", 1, 8, 3)
    tensors.conv("blocks.0.0.conv_pw", "blocks.0.0.bn2", 8, 8)
    tensors.inverted_block("blocks.1.0", 8, 16, 12)
    tensors.inverted_block("blocks.1.1", 12, 24, 12, excite=True)
    tensors.conv("blocks.2.0.conv", "blocks.2.0.bn1", 12, 32)
    return tensors


def resnet():
    tensors = Tensors()
    tensors.conv("conv1", "bn1", 3, 4, 7)
    for key, inputs, units in ("layer1.0", 4, 4), ("layer2.0", 4, 8):
        tensors.conv(f"{key}.conv1", f"{key}.bn1", inputs, units, 3)
        tensors.conv(f"{key}.conv2", f"{key}.bn2", units, units, 3)
    tensors.conv("layer2.0.downsample.0", "layer2.0.downsample.1", 4, 8)
    return tensors


def save(folder, tensors=None, architecture="mobilenetv3_small_100"):
    folder.mkdir(parents=True, exist_ok=True)
    values = {key: each.astype(np.float32) for key, each in (tensors or mobilenet()).items()}
    save_file(values, folder / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"mean": MEAN, "std": DEVIATION}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "README.md").write_text("---\ntags:\n- made-up\nlicense: cc0-1.0\n---\n# A card\n")
    return str(folder)


def tinted(count, side=48, classes=3, seed=0):
    """Noise with a colour for each class, which any averaged features show."""
    labels = np.arange(count, dtype=np.int64) % classes
    noise = np.random.default_rng(seed).normal(110, 10, (count, side, side, 3))
    tints = 60 * np.eye(3)[labels % 3][:, None, None]
    return Split((noise + tints).clip(0, 255).astype(np.uint8), labels)


def noise(count=60, side=48):
    images = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
    return Split(images, np.arange(count) % 3)


def tinted_dataset(side=48):
    return Dataset(("red", "green", "blue"), *(tinted(n, side, seed=n) for n in (60, 30, 24)))
