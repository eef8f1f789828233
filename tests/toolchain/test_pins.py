"""Board files against amaranth-boards, which has the same facts from the boards' schematics."""

import importlib

import pytest

from nearfab.core.board import load_board

PLATFORMS = {
    "icebreaker": "icebreaker.ICEBreakerPlatform",
    "upduino3": "upduino_v3.UpduinoV3Platform",
    "ulx3s-25f": "ulx3s.ULX3S_25F_Platform",
    "ulx3s-85f": "ulx3s.ULX3S_85F_Platform",
    "orangecrab-25f": "orangecrab_r0_2.OrangeCrabR0_2_25FPlatform",
    "tangnano9k": "tang_nano_9k.TangNano9kPlatform",
    "arty-a7-35t": "arty_a7.ArtyA7_35Platform",
    "arty-a7-100t": "arty_a7.ArtyA7_100Platform",
}


def platform_of(name):
    module, platform = f"amaranth_boards.{PLATFORMS[name]}".rsplit(".", 1)
    return getattr(importlib.import_module(module), platform)


def pins_of(resource, prefix=""):
    for part in resource.ios:
        if hasattr(part, "ios"):
            yield from pins_of(part, f"{prefix}{resource.name}.")
        elif hasattr(part, "names"):
            yield from ((prefix + resource.name, pin, part.invert) for pin in part.names)


@pytest.mark.parametrize("name", PLATFORMS)
def test_pins_clock_and_led_polarity(name):
    platform = platform_of(name)
    known = [pin for resource in platform.resources for pin in pins_of(resource)]
    pins, link = load_board(name).wiring()

    clock = next(r for r in platform.resources if (r.name, pins.clock, False) in pins_of(r))
    assert clock.clock.frequency == link.oscillator_mhz * 1e6
    for led in (pins.life_led, pins.activity_led):
        inverted = pins.leds_active_low or pins.leds_on_rgb_driver
        assert any("led" in use and (pin, invert) == (led, inverted) for use, pin, invert in known)
    serial = {use: pin for use, pin, _ in known}
    if name == "upduino3":
        wanted = [serial[f"spi_flash_1x.{use}"] for use in ("clk", "copi", "cs")]
        assert [pins.rx, pins.tx, *pins.pulled_up] == wanted
    elif name == "orangecrab-25f":
        header = platform.connectors[0].mapping
        assert (pins.rx, pins.tx, pins.high) == (header["0"], header["1"], (serial["program"],))
    else:
        assert (pins.rx, pins.tx) == (serial["uart.rx"], serial["uart.tx"])


@pytest.mark.parametrize("name", [name for name in PLATFORMS if name != "tangnano9k"])
def test_header_pins_are_on_a_connector(name):
    board, connectors = load_board(name), platform_of(name).connectors
    assert set(board.header) <= {pin for each in connectors for pin in each.mapping.values()}


@pytest.mark.parametrize("name", ["icebreaker", "ulx3s-25f", "ulx3s-85f"])
def test_memory_pins(name):
    known = {}
    for resource in platform_of(name).resources:
        for use, pin, _ in pins_of(resource):
            known[use] = (*known.get(use, ()), pin)
    board = load_board(name)
    flash, sdram = board.flash, board.sdram
    if name == "icebreaker":
        wanted = [known[f"spi_flash_4x.{use}"] for use in ("clk", "cs", "dq")]
        assert [(flash.clock,), (flash.select,), flash.data] == wanted
        return
    wanted = [known[f"spi_flash.{use}"][0] for use in ("cs", "copi", "cipo", "wp", "hold")]
    assert [flash.select, *flash.data] == wanted
    singles = {"clk": "clock", "clk_en": "clock_enable", "cs": "select", "we": "write"}
    for theirs, ours in (singles | {"ras": "ras", "cas": "cas"}).items():
        assert known[f"sdram.{theirs}"] == (getattr(sdram, ours),)
    for theirs, ours in {"ba": "bank", "a": "address", "dqm": "mask", "dq": "data"}.items():
        assert known[f"sdram.{theirs}"] == getattr(sdram, ours)
