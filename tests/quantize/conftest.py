import pytest

from nearfab.core.settings.train import Method
from nearfab.quantize.calibration_set import CalibrationSet
from tests.quantize.floats import classifier
from tests.synthetic import make_dataset


@pytest.fixture(scope="package")
def calibration_set():
    dataset = make_dataset(classes=6, train=600, validation=200)
    return CalibrationSet(classifier(dataset), dataset, Method(), seed=0)
