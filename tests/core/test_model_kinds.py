import pytest

from nearfab.core.errors import BadInput
from nearfab.core.model_kinds import MAX_MODEL_BYTES, model_kind


@pytest.mark.parametrize(
    ("name", "way_out"),
    [
        ("model.pt", "torch.onnx.export"),
        ("model.PTH", "torch.onnx.export"),
        ("model.pkl", "model.save"),
        ("model.json", "model.save"),
        ("saved_model.pb", "from_saved_model"),
        ("model.xyz", "or .tflite model"),
    ],
)
def test_a_file_that_is_not_taken_is_never_opened(name, way_out, tmp_path):
    with pytest.raises(BadInput, match=way_out):
        model_kind(tmp_path / name)


def test_a_saved_models_folder_is_told_how_to_convert(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(BadInput, match="from_saved_model"):
        model_kind(tmp_path)


@pytest.mark.parametrize("name", ["model.tflite", "model.onnx"])
def test_an_oversized_file_is_refused_unread(name, tmp_path):
    with (tmp_path / name).open("wb") as file:
        file.truncate(MAX_MODEL_BYTES + 1)
    with pytest.raises(BadInput, match="past the limit"):
        model_kind(tmp_path / name)
