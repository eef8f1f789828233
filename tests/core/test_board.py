import pytest

from nearfab.core.board import BOARDS, board_names, load_board
from nearfab.core.errors import BadInput
from nearfab.toolchain.families import family_of


def test_every_board_loads_under_its_own_name():
    boards = {name: load_board(name) for name in board_names()}
    assert all(board.name == name for name, board in boards.items())
    assert {name for name, board in boards.items() if board.hls_only} == {"pynq-z2", "zcu104"}
    assert boards["pynq-z2"].hls_part == "xc7z020clg400-1"
    assert boards["icebreaker"].hls_part is None


def test_a_board_file_from_version_0_2_keeps_its_sprams(tmp_path):
    text = (BOARDS / "upduino3.toml").read_text().replace("sprams = 4", "")
    for spram, count in ("true", 4), ("false", 0):
        (tmp_path / "mine.toml").write_text(text.replace("[part]", f"[part]\nspram = {spram}"))
        assert load_board(tmp_path / "mine.toml").chip.sprams == count


def test_memory_pins_are_constrained_only_in_designs_that_use_them():
    family = family_of(load_board("ulx3s-85f"))
    for memories, count in ([], 0), (["flash"], 5), (["flash", "sdram"], 44):
        ports = [pad.port for pad in family.pads(memories)]
        assert sum(port.startswith(("flash", "sdram")) for port in ports) == count


def test_no_board_has_a_known_electrical_fault():
    def pads(name):
        return {pad.pin: pad for pad in family_of(load_board(name)).pads([])}

    for name, pins in ("ulx3s-25f", "L2 F1"), ("ulx3s-85f", "L2 F1"), ("upduino3", "16"):
        assert all(pads(name)[pin].port.startswith("pulled_up") for pin in pins.split())
        assert all(pads(name)[pin].pulled_up for pin in pins.split())
    assert {pads("tangnano9k")[pin].standard for pin in ("10", "11")} == {"LVCMOS18"}
    links = [board.link for board in map(load_board, board_names()) if board.link]
    assert not any(8_000_000 in link.bauds for link in links)


def test_an_unknown_board_gets_a_hint():
    with pytest.raises(BadInput, match="did you mean 'icebreaker'"):
        load_board("icebraker")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("format = 1", "format = 2\nfuture = 1", "newer nearfab"),
        ('tx = "9"', 'tx = "6"', "two signals"),
        ('tx = "9"', 'tx = "9; exec rm"', "pins.tx"),
        ('tx = "9"', 'tx = "9\\n"', "pins.tx"),
        ('package = "sg48"', "", "part.package is required"),
        ("buffer_bytes = 16384", "buffer_bytes = 1000", "power of two"),
        ("buffer_bytes = 16384", "buffer_bytes = 32768", "at most"),
        ('select = "16"', 'select = "9"', "two signals are on one pin: 9"),
        ("0x10_0000", "0x10_1000", "multiple of 65536"),
        ("0x10_0000", "0x20_0000", "past the first 16 MB"),
        ("ram = false", "bootloader_bytes = 0x10_0000", "past the bootloader"),
        ("ram = false", "dfu = true", "DFU"),
        ("life_led", "live_led", "did you mean 'life_led'"),
    ],
)
def test_a_bad_board_file_gets_one_sentence(tmp_path, old, new, complaint):
    path, text = tmp_path / "mine.toml", (BOARDS / "icebreaker.toml").read_text()
    path.write_text(text)
    assert load_board(path).name == "mine"
    path.write_text(text.replace(old, new))
    with pytest.raises(BadInput, match=complaint):
        family_of(load_board(path))
