from dataclasses import replace

import pytest

from nearfab.board.protocol import DEVICE_FILE, DeviceInfo
from nearfab.core.board import load_board
from nearfab.core.errors import GateFailed
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell import bitstream
from nearfab.sim.connect import open_device
from nearfab.sim.test_bench import write_test_bench
from nearfab.toolchain import engine_cache
from tests.hardware.reading_core import FROM_FLASH

BOARD = load_board("icebreaker")
RETRAINED = replace(FROM_FLASH, seed=1, streamed_words=700, logit_exponent=-2)


class SynthesisError(Exception):
    pass


@pytest.mark.needs("icebox_vlog")
def test_a_new_program_reuses_the_routed_engine_and_is_still_checked(
    tmp_path, monkeypatch, fake_program
):
    def build(name, core, answers=None, board=BOARD, goal_mhz=20, **settings):
        rtl, images = core.write(tmp_path / name / "rtl"), core.images(2)
        write_test_bench(rtl, images, (answers or core).logits(images))
        folder, settings = tmp_path / name / "bitstream", DeviceSettings(**settings)
        return bitstream.build_bitstream(rtl, board, folder, settings, goal_mhz=goal_mhz)

    def refuse(design):
        raise SynthesisError

    monkeypatch.setattr(engine_cache, "cache_folder", lambda: tmp_path)
    first = build("first", FROM_FLASH)
    monkeypatch.setattr(bitstream, "synthesise", refuse)
    second = build("second", RETRAINED)
    assert not first.reused and second == replace(first, path=second.path, reused=True)

    before, after = (
        {file.name: file.read_bytes() for file in built.path.parent.iterdir()}
        for built in (first, second)
    )
    assert before.keys() == after.keys()
    assert {name for name in before if before[name] != after[name]} == {"weights.bin", DEVICE_FILE}
    info = DeviceInfo.load(second.path.with_name(DEVICE_FILE))
    assert (info.clock_mhz, info.logit_exponent) == (first.clock_mhz, -2)

    images = RETRAINED.images(2)
    device = open_device(second.path.parent, BOARD, level="bitstream")
    assert (device.logits(images) == RETRAINED.logits(images)).all()

    with pytest.raises(GateFailed, match="test vectors wrong"):
        build("wrong", RETRAINED, answers=replace(RETRAINED, seed=2))

    moved = BOARD.model_copy(update={"pins": BOARD.pins.model_copy(update={"tx": "4"})})
    for changes in ({"router_seed": 2}, {"max_clock_mhz": 49}, {"board": moved}):
        with pytest.raises(SynthesisError):
            build("changed", FROM_FLASH, **changes)
    fake_program("my-router", "")
    monkeypatch.setenv("NEXTPNR_ICE40", "my-router")
    with pytest.raises(SynthesisError):
        build("changed", FROM_FLASH)
