import numpy as np
import pytest

from nearfab.core import reference
from nearfab.core.pretrained import load_backbone
from nearfab.core.settings.train import Method
from nearfab.nn.build import training_model
from nearfab.nn.pretrained import start
from nearfab.nn.train import train
from tests import backbones

DATA = backbones.tinted_dataset(side=24)


@pytest.mark.parametrize(
    ("tensors", "architecture"),
    [(backbones.mobilenet, "mobilenetv3_small_100"), (backbones.resnet, "resnet18")],
)
def test_training_starts_from_the_backbone_and_a_fitted_classifier(tmp_path, tensors, architecture):
    backbone = load_backbone(backbones.save(tmp_path, tensors(), architecture))
    recipe = backbone.recipe(backbone.cuts[-1], stem_stride=1)
    model = training_model(recipe, DATA, 0, [], "float32")
    assert start(model, recipe, DATA, share=0.5)[-1] == "dense1"
    images = DATA.test.images
    features = reference.logits(backbone.features(backbone.cuts[-1:], DATA.shape, 1), images)
    kernel, bias = model.get_layer("dense1").get_weights()
    logits = np.asarray(model(images.astype(np.float32)))
    assert logits == pytest.approx(features @ kernel + bias, abs=0.02)
    assert (logits.argmax(axis=1) == DATA.test.labels).mean() > 0.9


def test_only_the_last_layers_are_fine_tuned(tmp_path):
    backbone = load_backbone(backbones.save(tmp_path))
    trained = train(
        backbone.recipe("block4"), DATA, Method(epochs=2, fine_tune=0.2), forecast=False
    )
    moved = {
        name: np.abs(
            trained.model.get_layer(name).kernel.numpy() - backbone.parameters[name].kernel
        )
        for name in ("block3expand", "block4")
    }
    assert moved["block3expand"].max() == 0 < moved["block4"].max() < 0.1
    assert trained.history[-1].validation_accuracy > 0.9
