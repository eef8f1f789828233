import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearfab.explore.choice import Design, Proposal, choose, hypervolume, on_front, shortlist

points = st.lists(st.tuples(st.sampled_from([10, 20, 40, 80]), st.sampled_from([0.5, 0.7, 1.0])))


@given(points)
def test_only_the_front_counts_towards_the_hypervolume(points):
    front = {point for point in points if on_front(point, points)}
    whole = hypervolume(points, (1, 0))
    assert hypervolume(front, (1, 0)) == pytest.approx(whole)
    assert all(hypervolume(front - {point}, (1, 0)) < whole for point in front)


def test_the_shortlist_starts_with_each_boards_choice_and_then_spreads_out():
    small, large = (
        [Proposal(f"net {rate}", 1, rate) for rate in rates]
        for rates in ((100, 100, 105, 200, 900), (50, 200))
    )
    names = [proposal.recipe for proposal in shortlist([small, large], 4)]
    assert names == ["net 100", "net 50", "net 900", "net 200"]


def design(network, rate, accuracy, board="a", variant=""):
    return Design(network, board, variant, {}, rate, accuracy)


def test_a_beaten_network_is_stopped_unless_trials_are_left():
    plain, beaten, fast = design(0, 1000, 0.9), design(1, 900, 0.8), design(2, 8000, 0.85)
    narrow = design(0, 1500, 0.89, variant="w4a4")
    designs = [beaten, narrow, fast, plain]
    assert set(map(designs.index, choose(designs, [plain], 3))) == {1, 2, 3}
    assert choose(designs, [plain], 9)[3:] == [beaten]
    assert choose(designs, [beaten], 1) == [beaten]


def test_every_board_gets_trials_and_they_share_networks():
    designs = [
        design(network, rate * speed, accuracy, board)
        for board, speed in (("slow", 1), ("fast", 100))
        for network, (rate, accuracy) in enumerate([(100, 0.9), (200, 0.88), (400, 0.85)])
    ]
    chosen = choose(designs, designs[:1], 2)
    assert [(each.board, each.network) for each in chosen] == [("slow", 0), ("fast", 0)]
