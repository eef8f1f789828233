import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfab.core.errors import BadInput
from nearfab.core.recipe import Conv, Dense, Recipe, load_recipe, padded_window, recipe_names
from nearfab.core.settings.train import Method, TrainSettings


def parse(*layers, **others):
    return Recipe.parse({"layers": layers, **others}, "recipe")


@pytest.mark.parametrize("name", recipe_names())
def test_every_recipe_survives_saving_and_suits_other_data(name, tmp_path):
    recipe = load_recipe(name)
    recipe.save(tmp_path / "copy.toml")
    assert load_recipe(tmp_path / "copy.toml") == recipe
    assert recipe.network((*(recipe.image_size or (30, 36)), 3), 7).classes == 7


def test_alexnet_has_the_papers_layers():
    network = load_recipe("alexnet").network((224, 224, 3), 1000)
    convs = 11 * 11 * 3 * 96 + 5 * 5 * 48 * 256 + 9 * (256 * 384 + 192 * 384 + 192 * 256)
    dense = 6 * 6 * 256 * 4096 + 4096 * 4096 + 4096 * 1000
    trained = [conv for conv in network.convs if not conv.name.startswith("lrn")]
    assert sum(conv.weights.size for conv in trained) == convs + dense == 60_954_656
    assert sum(conv.units for conv in trained) == 96 + 256 + 384 + 384 + 256 + 8192 + 1000
    assert [conv.groups for conv in trained[:5]] == [1, 2, 1, 2, 2]
    assert [network.shapes[f"pool{n}"][0] for n in (1, 2, 3)] == [27, 13, 6]
    norms = [layer.inputs[0] for layer in network.layers if layer.name in ("lrn1", "lrn2")]
    assert norms == ["conv1", "conv2"]


@pytest.mark.parametrize("classes", [10, 100])
def test_dsn_nin_has_the_papers_layers(classes):
    recipe = load_recipe("dsn-nin")
    network = recipe.network((32, 32, 3), classes)
    first = 25 * 3 * 192 + 192 * 160 + 160 * 96
    second = 25 * 96 * 192 + 2 * 192 * 192
    third = 9 * 192 * 192 + 192 * 192 + 192 * classes
    assert network.weight_count == first + second + third
    assert [network.shapes[f"pool{n}"][0] for n in (1, 2, 3)] == [16, 8, 1]
    marked = {step.name: step.gamma for step in recipe.steps(classes) if step.companion}
    assert marked == {"conv1": 0.8, "conv4": 0.8, "conv7": 1.4}


@pytest.mark.parametrize(
    ("name", "shape", "classes", "weights"),
    [
        ("yardstick", (28, 28, 1), 10, 72 + 1152 + 4000),
        ("lenet5", (28, 28, 1), 10, 150 + 2400 + 400 * 120 + 120 * 84 + 840),
        ("dsn-mnist", (28, 28, 1), 10, 800 + 51_200 + 1024 * 500 + 5000),
        ("fnn-mnist", (28, 28, 1), 10, 7 * 88 + 9 * 7 * 35 + 6 * 9 * 5 + 4 * 4 * 6 * 10),
        ("fnn-cmu", (30, 32, 1), 20, 7 * 16 + 7 * 7 * 25 + 5 * 7 * 20 + 4 * 4 * 5 * 20),
    ],
)
def test_weight_counts(name, shape, classes, weights):
    assert load_recipe(name).network(shape, classes).weight_count == weights


def test_fixed_widths_go_by_layer_name():
    recipe = load_recipe("yardstick")
    assert recipe.weight_bits == {"conv1": 8, "conv2": 8, "dense1": 8}
    assert recipe.activation_bits == {"conv1": 8, "conv2": 8}


@given(st.integers(1, 30), st.integers(1, 9), st.integers(1, 4))
def test_same_padding_gives_one_output_for_each_stride(side, kernel, stride):
    window = padded_window((kernel, kernel), (stride, stride), "same", (side, side, 1))
    assert window.positions(side, side) == (-(-side // stride),) * 2


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (Conv(units=4, kernel=9), "'conv1' has a 9x9 window, but its input is only 8x8"),
        (Conv(units=4, groups=2), "'conv1' cannot map 3 channels to 4 in 2 group"),
    ],
)
def test_shape_errors_name_the_layer_and_the_sizes(first, message):
    with pytest.raises(BadInput, match=message):
        Recipe(layers=[first, Dense()]).network((8, 8, 3), 2)


def test_the_last_layer_must_match_the_classes():
    with pytest.raises(BadInput, match=r"'dense1'.*1x1x5 outputs.*3 classes"):
        Recipe(layers=[Dense(units=5)]).network((8, 8, 1), 3)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([{"type": "pool"}], "needs a conv or dense"),
        ([{"type": "conv"}, {"type": "dense"}], "'conv1' needs `units`"),
        ([{"type": "dense", "unit": 3}], "did you mean 'units'"),
        ([{"type": "lstm"}], "lstm"),
        ([{"type": "add", "skip": "dense1"}, {"type": "dense"}], "no earlier layer"),
        ([{"type": "pool", "name": "dense1"}, {"type": "dense"}], "'dense1' is taken"),
    ],
)
def test_malformed_recipes_are_refused(layers, message):
    with pytest.raises(BadInput, match=message):
        parse(*layers)


def test_a_newer_format_is_refused_before_its_new_fields():
    with pytest.raises(BadInput, match="format 2 needs a newer nearfab"):
        parse({"type": "dense"}, format=2, novelty=True)


def test_an_unknown_name_lists_the_recipes():
    with pytest.raises(BadInput, match="lenet5"):
        load_recipe("lenet")


def test_the_users_settings_come_before_the_recipes():
    merged = TrainSettings(epochs=2, shift=0).over(Method(epochs=9, shift=0.1, loss="hinge"))
    assert (merged.epochs, merged.shift, merged.loss) == (2, 0, "hinge")


@pytest.mark.parametrize(
    ("layers", "pattern"),
    [
        (
            '{ type = "conv", units = 4, padding = 20000 },',
            "padding: 20,000 is more than the limit",
        ),
        ('{ type = "conv", units = 64, padding = 256 },' * 2, "values for an image, more than"),
        ('{ type = "conv", units = 4, kernel = 1000000, padding = "same" },', "kernel.*65536"),
        ('{ type = "dropout" },' * 3000, "3,001 are more than the limit of 200"),
        ("[" * 5000 + "]" * 5000 + ",", "nested more than"),
        ("[" * 100 + "]" * 100 + ",", "nested more than"),
        ("{ " + "a." * 100_000 + "b = 1 },", "nested more than"),
        (" " * 2**20, "longer than the limit"),
    ],
    ids=range(8),
)
def test_an_oversized_recipe_is_refused(tmp_path, layers, pattern):
    (tmp_path / "a.toml").write_text(f'layers = [{layers} {{ type = "dense" }}]')
    with pytest.raises(BadInput, match=pattern):
        load_recipe(tmp_path / "a.toml").network((28, 28, 1), 10)
