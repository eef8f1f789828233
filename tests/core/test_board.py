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
