import pytest

from nearfab.core.board import BOARDS, board_names, load_board
from nearfab.core.errors import BadInput
from nearfab.core.peripherals import equipped, suited_to_camera, wiring_table
from nearfab.core.settings import Settings
from nearfab.core.settings.device import DeviceSettings

ALL = DeviceSettings(camera="ov7670", host="spi")


def test_every_board_with_a_header_takes_everything_at_once():
    boards = [board for board in map(load_board, board_names()) if board.camera]
    assert len(boards) == 7
    for board in boards:
        wires = wiring_table(board, ALL, classes=16)
        assert len({wire.pin for wire in wires}) == 14 + 6 + 4
        assert all(wire.header for wire in wires)


def test_room_is_kept_only_for_what_is_on():
    board = load_board("icebreaker")
    assert equipped(board, DeviceSettings()) is board
    chip = equipped(board, ALL).chip
    assert chip.reserved_luts > board.chip.reserved_luts and chip.reserved_brams > 0


def test_a_camera_changes_only_the_defaults():
    device = {"device": {"camera": "hm01b0"}}
    data = suited_to_camera(Settings(**device), is_imported=False).data
    assert (data.fit, data.channels) == ("crop", 1)
    data = suited_to_camera(Settings(**device, data={"fit": "stretch"}), is_imported=True).data
    assert (data.fit, data.channels) == ("stretch", None)


@pytest.mark.parametrize(
    ("name", "old", "new", "classes", "complaint"),
    [
        ("icebreaker", "", "", 17, "answer_class4 and spi_miso are both on pin 32"),
        ("icebreaker", "", "", 33, "33 classes need 6 answer pins"),
        ("icebreaker", 'pclk = "31"', 'pclk = "16"', 2, "flash_select and camera_pclk"),
        ("icebreaker", "[camera]", "[camera]\nvolts = 1.8", 2, "camera.volts is 1.8"),
        ("tangnano9k", 'sck = "36"', 'sck = "80"', 2, "bank is at 1.8 V"),
        ("orangecrab-25f", "", "", 2, r"no \[camera\] table"),
    ],
)
def test_a_clash_is_refused(tmp_path, name, old, new, classes, complaint):
    path = tmp_path / "mine.toml"
    path.write_text((BOARDS / f"{name}.toml").read_text().replace(old, new))
    with pytest.raises(BadInput, match=complaint):
        wiring_table(load_board(path), ALL, classes)
    assert wiring_table(load_board(path), DeviceSettings(), classes) == []
