"""Large networks with typical random weights, from the plan to the simulated board.

python -m benchmarks.shared.scale [NETWORK]... [--board NAME] [--no-route]
"""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.firmware import designs
from benchmarks.shared.mobilenet import mobilenet_v3
from nearfab.accelerator.planner import find_plan
from nearfab.accelerator.sketch import sketch
from nearfab.core import reference
from nearfab.core.board import load_board
from nearfab.core.network import INPUT, LINEAR, RELU, Add, Conv, Layer, Network, Pool, Window
from nearfab.core.settings.device import DeviceSettings
from nearfab.core.settings.firmware import FirmwareSettings
from nearfab.shell.bitstream import build_bitstream
from nearfab.shell.design import write_design
from nearfab.sim.connect import open_device

WORK = Path("build/benchmarks/scale")
IMAGES = 3
ONE_SEED = DeviceSettings(router_tries=1)


def resnet18(size: int = 96, classes: int = 10, bits: int = 6) -> Network:
    """He, Zhang, Ren and Sun (2016), with its batch norms folded."""
    layers: list[Layer] = []
    channels = {INPUT: 3}

    def add(layer: Layer, units: int) -> str:
        layers.append(layer)
        channels[layer.name] = units
        return layer.name

    def conv(source: str, units: int, kernel: int, stride: int = 1, relu: bool = False) -> str:
        layer = Conv(
            name=f"conv{len(layers)}",
            inputs=(source,),
            weights=np.zeros((kernel, kernel, channels[source], units), np.float32),
            bias=np.zeros(units, np.float32),
            stride=(stride, stride),
            pads=(kernel // 2,) * 4,
            activation=RELU if relu else LINEAR,
        )
        return add(layer, units)

    stem, window = conv(INPUT, 64, 7, 2, relu=True), Window((3, 3), (2, 2), (1, 1, 1, 1))
    last = add(Pool(name="pool", inputs=(stem,), kind="max", window=window), 64)
    for units in (64, 64, 128, 128, 256, 256, 512, 512):
        stride = units // channels[last]
        branch = conv(conv(last, units, 3, stride, relu=True), units, 3)
        skip = conv(last, units, 1, stride) if stride > 1 else last
        last = add(Add(name=f"add{len(layers)}", inputs=(branch, skip), activation=RELU), units)
    whole = Window((-(-size // 32),) * 2)
    conv(add(Pool(name="mean", inputs=(last,), kind="average", window=whole), 512), classes, 1)
    return sketch(Network((size, size, 3), tuple(layers)), bits, 8)


NETWORKS: dict[str, Callable[[], Network]] = {
    "dsn-nin": lambda: designs.network("dsn-nin", (32, 32, 3), 10, 6, 8),
    "resnet18": resnet18,
    "mobilenet": lambda: mobilenet_v3(224, head=True),
    "mobilenet-backbone": lambda: mobilenet_v3(128),
    **{f"mobilenet-cut-{size}": partial(mobilenet_v3, size, 8) for size in (96, 128, 160)},
}


def main(
    networks: Annotated[list[str] | None, typer.Argument()] = None,
    board: str = "ulx3s-85f",
    route: bool = True,
) -> None:
    designs.heading(
        *("Network", "Weights", "MACs", "Multipliers", "Busy", "Planned cycles", "Cycles", "MHz"),
        *("Latency, ms", "LUTs, planned / used", "Block RAMs", "Mismatches", "CPU s"),
    )
    target = load_board(board)
    for name in networks or NETWORKS:
        started, network, folder = sum(os.times()[:4]), NETWORKS[name](), WORK / board / name
        plan = find_plan(network, target.chip, FirmwareSettings(style="shared"))
        plan.write(folder / "rtl")
        paths = (folder / "rtl", target, folder / "bitstream")
        if route:
            built = build_bitstream(*paths, ONE_SEED, latency_cycles=plan.latency_cycles)
            luts, brams = f"{built.luts - target.chip.reserved_luts:,}", built.brams
        else:
            write_design(*paths, latency_cycles=plan.latency_cycles)
            luts, brams = "-", plan.brams
        images = designs.random_images(network, IMAGES + 1)[1:]
        expected = reference.logits(network, images)
        assert len(np.unique(expected, axis=0)) == IMAGES, "the logits must depend on the image"
        with open_device(folder / "bitstream", target) as device:
            wrong = int((device.logits(images) != expected).any(axis=1).sum())
            cycles, mhz = device.burst(1), device.info.clock_mhz
        designs.row(
            *(name, network.weight_count, network.macs, plan.multipliers),
            *(f"{network.macs / plan.multipliers / cycles:.0%}", plan.latency_cycles, cycles),
            *(f"{mhz:.1f}", f"{cycles / mhz / 1000:.1f}", f"{plan.luts:,} / {luts}", brams, wrong),
            round(sum(os.times()[:4]) - started),
        )


if __name__ == "__main__":
    typer.run(main)
