import hashlib
import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants
from scipy.signal import correlate

from nearfab.core import reference
from nearfab.core.errors import BadInput
from nearfab.core.pretrained import Refused, Unreachable, load_backbone, source
from nearfab.core.probe import fit_probe
from nearfab.core.recipe import Conv, Dense, Recipe, load_recipe
from tests import backbones

IMAGE = np.random.default_rng(0).integers(0, 256, (1, 35, 35, 3), np.uint8)


def unit(tensors, key, norm, x, stride=1, padded=True):
    """A conv and its batch norm as PyTorch defines them, on channels x rows x columns."""
    kernels = tensors[f"{key}.weight"]
    x = np.pad(x, [(0, 0), *[(kernels.shape[2] // 2 * padded,) * 2] * 2])
    inputs = x[:, None] if kernels.shape[1] == 1 else [x] * len(kernels)
    maps = [correlate(*pair, "valid")[0] for pair in zip(inputs, kernels, strict=True)]
    parts = ("weight", "bias", "running_mean", "running_var")
    scale, offset, mean, variance = (tensors[f"{norm}.{part}"][:, None, None] for part in parts)
    return (np.array(maps)[:, ::stride, ::stride] - mean) / np.sqrt(
        variance + 1e-5
    ) * scale + offset


def normalised(image):
    return ((image / 255 - backbones.MEAN) / backbones.DEVIATION).transpose(2, 0, 1)


def test_a_mobilenet_computes_what_its_tensors_define(tmp_path):
    t, backbone = backbones.mobilenet(), load_backbone(backbones.save(tmp_path))

    def conv(key, name, norm, x, stride=1):
        return unit(t, f"{key}.{name}", f"{key}.{norm}", x, stride)

    def dense(key, x):
        return t[f"{key}.weight"][:, :, 0, 0] @ x + t[f"{key}.bias"]

    def hard_sigmoid(x):
        return np.clip(x / 6 + 0.5, 0, 1)

    x = unit(t, "conv_stem", "bn1", normalised(IMAGE[0]), 2, padded=False)
    x = conv("blocks.0.0", "conv_dw", "bn1", x * hard_sigmoid(x), 2).clip(0)
    x = conv("blocks.1.0", "conv_pw", "bn1", conv("blocks.0.0", "conv_pw", "bn2", x)).clip(0)
    first = x.mean(axis=(1, 2))
    skip = conv("blocks.1.0", "conv_pwl", "bn3", conv("blocks.1.0", "conv_dw", "bn2", x, 2).clip(0))
    x = conv("blocks.1.1", "conv_pw", "bn1", skip).clip(0)
    x = conv("blocks.1.1", "conv_dw", "bn2", x).clip(0)
    hidden = dense("blocks.1.1.se.conv_reduce", x.mean(axis=(1, 2))).clip(0)
    x = x * hard_sigmoid(dense("blocks.1.1.se.conv_expand", hidden))[:, None, None]
    x = conv("blocks.2.0", "conv", "bn1", skip + conv("blocks.1.1", "conv_pwl", "bn3", x), 2)
    assert backbone.cuts == ("block2expand", "block3expand", "block4")
    found = reference.logits(backbone.features(["block2expand", "block4"], IMAGE.shape[1:]), IMAGE)
    last = (x * hard_sigmoid(x)).mean(axis=(1, 2))
    assert found[0] == pytest.approx(np.hstack([first, last]), abs=1e-3)


def test_a_resnet_takes_its_shortcut_from_the_blocks_input(tmp_path):
    t = backbones.resnet()
    backbone = load_backbone(backbones.save(tmp_path, t, "resnet18"))
    maps = reference.maps(backbone.features(["block2"], IMAGE.shape[1:]), IMAGE)
    x = maps["block1"][0].transpose(2, 0, 1)
    main = unit(t, "layer2.0.conv1", "layer2.0.bn1", x, 2).clip(0)
    total = unit(t, "layer2.0.conv2", "layer2.0.bn2", main)
    total += unit(t, "layer2.0.downsample.0", "layer2.0.downsample.1", x, 2)
    assert maps["features"].ravel() == pytest.approx(total.clip(0).mean(axis=(1, 2)), abs=1e-3)


def test_grey_images_count_as_three_equal_colours(tmp_path):
    backbone, grey = load_backbone(backbones.save(tmp_path)), IMAGE[..., :1]
    one, three = (
        reference.logits(backbone.features(backbone.cuts, images.shape[1:]), images)
        for images in (grey, grey.repeat(3, axis=3))
    )
    assert one == pytest.approx(three, abs=1e-3)


def test_a_cut_is_a_recipe_that_can_be_saved_and_edited(tmp_path):
    backbone = load_backbone(backbones.save(tmp_path / "net"))
    (recipe := backbone.recipe("block4", stem_stride=1)).save(tmp_path / "cut.toml")
    assert load_recipe(tmp_path / "cut.toml") == recipe
    assert backbone.licence == "cc0-1.0"
    stem = recipe.layers[0]
    own = Recipe(layers=(stem, Conv(units=5), Dense())).network((8, 8, 3), 2)
    assert list(backbone.weights_for(own)) == ["stem"]
    wider = Recipe(layers=(stem.model_copy(update={"units": 9}), Dense())).network((8, 8, 3), 2)
    with pytest.raises(BadInput, match=r"'stem' has 3x3x3x9 weights, but in .* it has 3x3x3x8"):
        backbone.weights_for(wider)


def changed(key, value):
    tensors = backbones.mobilenet()
    tensors.pop(key) if value is None else tensors.update({key: np.array(value)})
    return lambda folder: backbones.save(folder, tensors)


def written(name, content):
    return lambda folder: (folder / name).write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (written("model.safetensors", b"version https://git-lfs"), "Cannot read"),
        (written("config.json", b"{"), "not the config of a timm model"),
        (written("config.json", b"\xff\xfe"), "Cannot read"),
        (written("config.json", json.dumps({"model_type": "vit"}).encode()), "architecture"),
        (lambda folder: backbones.save(folder, None, "vit_tiny"), "knows mobilenetv2"),
        (lambda folder: backbones.save(folder, None, "resnet18"), "lacks 'conv1.weight'"),
        (changed("bn1.bias", None), "lacks 'bn1.bias'"),
        (changed("bn1.bias", [0.0]), "does not have 8 values"),
        (changed("bn1.bias", [np.nan] * 8), "NaN"),
        (changed("bn1.running_var", [-1] * 8), "negative variance"),
        (changed("blocks.2.0.conv.weight", np.ones((32, 5, 1, 1))), "takes 5 channels, not 12"),
    ],
)
def test_a_damaged_folder_is_refused(tmp_path, damage, message):
    backbones.save(tmp_path)
    damage(tmp_path)
    with pytest.raises(BadInput, match=message):
        load_backbone(str(tmp_path))


def test_other_weights_than_the_recipes_are_refused(tmp_path):
    with pytest.raises(BadInput, match="the recipe was made for 0000"):
        load_backbone(backbones.save(tmp_path), "0" * 64)
    with pytest.raises(BadInput, match="neither a folder nor a name"):
        load_backbone(str(tmp_path / "missing"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A local stand-in for the hub, with the one model made/up. Yields the paths asked for."""
    folder, asked = Path(backbones.save(tmp_path / "served")), []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            if not self.path.startswith("/made/up/"):
                return self.send_error(404)
            content = (folder / Path(self.path).name).read_bytes()
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content * (self.command == "GET"))

        do_GET = do_HEAD

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield asked
        server.shutdown()


def test_a_download_is_announced_made_once_and_checked(hub, tmp_path, caplog):
    caplog.set_level(logging.INFO, "nearfab")
    first, requests = load_backbone("made/up"), len(hub)
    assert load_backbone("made/up").credit == first.credit and len(hub) == requests
    assert first.licence == "cc0-1.0"
    assert caplog.text.count("Downloading made/up") == 1
    (weights,) = (tmp_path / "cache").rglob("model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    with pytest.raises(BadInput, match="is damaged"):
        load_backbone("made/up")


def test_a_wrong_name_and_a_huge_model_are_refused(hub, monkeypatch):
    with pytest.raises(Refused, match="Cannot download other/name"):
        load_backbone("other/name")
    monkeypatch.setattr(source, "MAX_BYTES", 100)
    with pytest.raises(BadInput, match="past the limit"):
        load_backbone("made/up")
    assert len(hub) == 2


def test_with_no_network_it_is_unreachable():
    with pytest.raises(Unreachable) as raised:
        load_backbone("made/up")
    assert not isinstance(raised.value, Refused)


def test_a_probe_does_not_credit_what_it_learnt_by_heart():
    labels = np.arange(90) % 3
    noise = np.random.default_rng(0).normal(size=(90, 300))
    probe = fit_probe(noise, labels, 3)
    assert ((noise @ probe.kernel + probe.bias).argmax(axis=1) == labels).all()
    assert (probe.left_out.argmax(axis=1) == labels).mean() < 0.5
    telling = noise + 3 * (labels[:, None] == np.arange(300) % 30)
    assert (fit_probe(telling, labels, 3).left_out.argmax(axis=1) == labels).all()


@pytest.mark.parametrize(
    ("source_layer", "message"),
    [("later", "no earlier layer"), ("input", "no layer reads 'conv1'")],
)
def test_a_layers_input_must_exist_and_leave_none_unread(source_layer, message):
    with pytest.raises(ValueError, match=message):
        Recipe(layers=(Conv(units=2), Conv(units=2, input=source_layer), Dense()))
