import numpy as np
from hypothesis import given, settings

from nearfab.backend.convert import convert
from nearfab.backend.graph import read_graph
from nearfab.backend.rewrites import for_parser, for_vitis, is_depthwise
from nearfab.core import reference
from nearfab.core.integer import lower
from nearfab.core.network import INPUT, PIXELS, Concat, Conv, Network
from tests.strategies import EXTRA_BLOCKS, random_images, random_network, seeds


def assert_same_logits(first, second):
    images = random_images(first.input_shape, 8)
    np.testing.assert_array_equal(reference.logits(first, images), reference.logits(second, images))


@settings(max_examples=60)
@given(seeds)
def test_rewrites_keep_every_logit(seed):
    network = random_network(seed, extra=EXTRA_BLOCKS)
    rewritten = for_vitis(network)
    assert_same_logits(rewritten, network)
    assert all(layer.activation.ceiling is None for layer in rewritten.layers)
    assert all(conv.groups == 1 or is_depthwise(conv) for conv in rewritten.convs)
    for step in lower(rewritten).layers:
        if getattr(step.layer, "kind", None) == "max" and any(step.layer.window.pads):
            assert not step.inputs[0].span.signed


@settings(max_examples=60)
@given(seeds)
def test_any_reuse_factor_becomes_one_that_hls4ml_can_build(seed):
    network, rng = for_vitis(random_network(seed, extra=EXTRA_BLOCKS)), np.random.default_rng(seed)
    reuse = {conv.name: int(rng.integers(1, conv.weights.size + 1)) for conv in network.convs}
    model = convert(network, "Vitis", reuse)
    backend = model.config.backend
    for layer in model.get_layers():
        if layer.get_attr("strategy") == "resource":
            valid = backend.get_valid_reuse_factors(*backend.get_layer_mult_size(layer))
            assert layer.get_attr("reuse_factor") in valid
        if layer.get_attr("function_cpp"):
            assert layer.get_output_variable().type.precision.width > 1, "the default type"


@settings(max_examples=60)
@given(seeds)
def test_the_model_graph_gives_the_network_back(seed):
    network = random_network(seed, extra=EXTRA_BLOCKS)
    read = read_graph(convert(for_parser(network), "Amaranth")).network
    assert_same_logits(read, network)
    assert read.input_shape == network.input_shape
    assert read.macs <= network.macs
    groups = {conv.name: conv.groups for conv in network.convs}
    assert all(conv.groups == groups[conv.name] for conv in read.convs)
    assert {layer.name for layer in read.layers} <= {layer.name for layer in network.layers}


def test_a_map_may_have_more_readers_than_hls4ml_can_clone():
    network = Network((2, 2, 1), (Concat(name="many", inputs=(INPUT,) * 15),), PIXELS)
    assert_same_logits(for_vitis(network), network)
    convert(for_vitis(network), "Vitis")


def test_groups_are_neither_spread_out_nor_guessed():
    weights = np.tile(np.eye(4), (2, 2, 1, 1))
    grouped = Conv(name="a", inputs=(INPUT,), weights=weights[:, :, :2], bias=np.ones(4), groups=2)
    diagonal = Conv(name="b", inputs=("a",), weights=weights, bias=np.ones(4))
    network = for_parser(Network((4, 4, 4), (grouped, diagonal), PIXELS))
    model = convert(network, "Amaranth")
    assert model.graph["a"].weights["weight"].shape == [2, 2, 2, 4]
    assert [conv.groups for conv in read_graph(model).network.convs] == [2, 1]
    assert "GroupedConv" not in {node.class_name for node in convert(network, "Vitis").get_layers()}
