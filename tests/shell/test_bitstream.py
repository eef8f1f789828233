import re
import shutil

import pytest

from nearfab.core.board import load_board
from nearfab.core.errors import BadInput, GateFailed
from nearfab.core.settings.device import DeviceSettings
from nearfab.shell.bitstream import build_bitstream, count_resources
from nearfab.shell.design import write_design
from nearfab.sim import gate_level
from nearfab.sim.board import baud_step_of
from nearfab.sim.connect import open_device
from nearfab.toolchain import routing, tools
from nearfab.toolchain.families import family_of
from nearfab.toolchain.families.base import Resources
from nearfab.toolchain.families.ecp5 import Ecp5
from nearfab.toolchain.families.ice40 import Ice40
from tests.hardware import cores
from tests.hardware.fake_core import PLAIN

ICEBREAKER = load_board("icebreaker")


def settings_of(config):
    for block in config.split("\n."):
        tile, *lines = block.splitlines()
        yield from ((tile, line) for line in lines)


def test_an_ecp5_netlist_is_exact_and_its_bitstream_has_the_routed_clock(tmp_path, monkeypatch):
    def also_unchanged(family, folder, pll, step, real=Ecp5.pack):
        shutil.copy(folder / "routed.config", folder / "first.config")
        real(family, folder, pll, step)

    monkeypatch.setattr(Ecp5, "pack", also_unchanged)
    board, folder = load_board("ulx3s-25f"), tmp_path / "bitstream"
    plan = cores.compile_for(board, tmp_path / "rtl")
    (tmp_path / "rtl" / "vectors.npz").unlink()
    built = build_bitstream(tmp_path / "rtl", board, folder)
    assert 0.95 * built.fmax_mhz < built.clock_mhz <= built.fmax_mhz
    assert (built.dsps, built.brams) == (plan.dsps, plan.brams + board.chip.reserved_brams)
    images, logits = cores.vectors()
    assert (open_device(folder, board, level="bitstream").logits(images) == logits).all()

    # Setting the clock after routing changes the PLL and some constant LUTs, and nothing else.
    unpack = tools.Tool("ecpunpack", Ecp5.packer.package)
    Ecp5.packer.run(["first.config", "first.bit"], folder)
    Ecp5.packer.run(["--bootaddr", "0x200000", "first.config", "bootloader.bit"], folder)
    heads = ((folder / name).read_bytes()[:4096].hex() for name in ("top.bit", "bootloader.bit"))
    assert [bool(re.search(Ecp5.plain_bitstream, head)) for head in heads] == [True, False]
    for name in ("first", "top"):
        unpack.run([f"{name}.bit", f"{name}.config"], folder)
    first, config = ((folder / name).read_text() for name in ("first.config", "top.config"))
    changed = set(settings_of(first)) ^ set(settings_of(config))
    tables = {line for _, line in changed if ".INIT " in line}
    assert all(line.endswith(("0" * 16, "1" * 16)) for line in tables)
    assert all(line.startswith("word: CLK") or line in tables for _, line in changed)
    assert 0 < len(changed) < 30
    # The serial input, and the ESP32's GPIO0 in each version of the board.
    assert config.count("PULLMODE UP") == 3

    def divider(name):
        return 1 + int(config.partition(f"word: {name}_DIV ")[2][:7] or "0", 2)

    clock = 25 / divider("CLKI") * divider("CLKFB") * divider("CLKOP") / divider("CLKOS")
    assert clock == pytest.approx(built.clock_mhz)
    # In these LUTs a table of all ones is a bit that is set, and unpacking leaves that table out.
    step, _ = baud_step_of(folder)
    zeros = [text.count(f".INIT {'0' * 16}") for text in (first, config)]
    planned = write_design(tmp_path / "rtl", board, tmp_path / "planned").planned.step
    assert zeros[0] - zeros[1] == step.bit_count() - planned.bit_count()


def test_a_synthesis_fault_fails_the_build(tmp_path, monkeypatch):
    """Plain synth_ice40 loses the weights of this core: see Ice40.synthesis."""
    board = load_board("upduino3")
    cores.compile_for(board, tmp_path / "rtl")
    monkeypatch.setattr(Ice40, "synthesis", lambda _: ["synth_ice40 -top top -run :check"])
    monkeypatch.setattr(routing, "best_routing", lambda *_: (None, []))
    with pytest.raises(GateFailed, match="test vectors wrong"):
        build_bitstream(tmp_path / "rtl", board, tmp_path / "bitstream")


def test_the_link_takes_what_the_board_file_reserves(tmp_path):
    (rtl := PLAIN.write(tmp_path / "rtl")).joinpath("core.v").write_text(
        "module nearfab_core(input clk, rst, s_axis_tvalid, s_axis_tlast, m_axis_tready,"
        " input [7:0] s_axis_tdata, output reg [15:0] m_axis_tdata,"
        " output reg s_axis_tready, m_axis_tvalid, m_axis_tlast);"
        " always @(posedge clk) {m_axis_tdata, s_axis_tready, m_axis_tvalid, m_axis_tlast} <="
        " {m_axis_tdata, s_axis_tdata, m_axis_tready, s_axis_tvalid, rst}; endmodule"
    )
    used = count_resources(rtl, ICEBREAKER, tmp_path / "count")
    assert 0.85 < (used.luts - 19) / ICEBREAKER.chip.reserved_luts <= 1  # 19 are the core's.
    assert (used.dsps, used.brams) == (0, 0)

    wrong_pin = ICEBREAKER.model_copy(
        update={"pins": ICEBREAKER.pins.model_copy(update={"tx": "99"})}
    )
    design = write_design(rtl, wrong_pin, tmp_path / "count")
    with pytest.raises(BadInput, match=r"Check the part and the pins.*99"):
        routing.best_routing(design.folder, design.family, DeviceSettings(), 40, 40)


@pytest.fixture
def made_up_routing(monkeypatch):
    """For routers that leave no wires to time."""
    monkeypatch.setattr(Ice40, "finish_routing", lambda self, routed, reported: reported)


def router_log(cells=4000, ending=""):
    table = f"ICESTORM_LC: {cells}/ 5280 1%\nInfo: ICESTORM_RAM: 3/ 30 1%"
    return f"Info: Device utilisation:\nInfo: {table}\n{ending}"


def routed(mhz, warning=""):
    early = "Info: Max frequency for clock 'clk': 99.00 MHz\nInfo: Routing complete.\n"
    return router_log(ending=f"{early}Info: Max frequency for clock 'clk': {mhz} MHz\n{warning}")


CROWDED = router_log(ending="ERROR: Unable to find legal placement for all cells")


@pytest.fixture(params=[0, 3], ids=["one-core", "four-cores"])
def route(design_of, made_up_routing, monkeypatch, request):
    """Routes with a router that prints the given logs in turn. Returns the kept one's number."""

    monkeypatch.setattr(routing, "_spare_routers", lambda family: request.param)
    monkeypatch.setattr(routing, "_placer", lambda family, folder: "static")

    def with_logs(*logs, asked=True):
        def nextpnr(family, folder, arguments, log_name, *_):
            seed = int(arguments[arguments.index("--seed") + 1])
            (folder / log_name).write_text(logs[seed - 1])
            if "ERROR" in logs[seed - 1]:
                raise tools.ToolFailed("nextpnr", folder / log_name)
            (folder / f"attempt-{seed}.json").write_text(str(seed))
            return logs[seed - 1]

        monkeypatch.setattr(routing, "nextpnr", nextpnr)
        design = design_of(PLAIN)
        best, notes = routing.best_routing(
            design.folder, design.family, DeviceSettings(), 40, 40, asked
        )
        assert (design.folder / "routed.json").read_text() == str(best.seed)
        return best.seed, notes

    return with_logs


def test_a_good_first_seed_is_the_only_one(route):
    assert route(routed(41)) == (1, [])


def test_poor_seeds_are_retried_and_the_best_is_kept(route):
    seed, notes = route(routed(30), routed(35), CROWDED)
    assert (seed, notes[-1]) == (2, "Kept seed 2, at 35.0 MHz.")
    assert route(routed(60, "Warning: Hold/min time violation"), routed(45))[0] == 2


def test_only_a_large_design_with_no_goal_settles_for_a_slower_clock(route, monkeypatch):
    monkeypatch.setattr(routing, "resources", lambda family, log: Resources(4000, 0, 0))
    logs = routed(35), routed(41)
    assert route(*logs, asked=False)[0] == 2
    monkeypatch.setattr(routing, "_LARGE_LUTS", 3000)
    assert (route(*logs, asked=False)[0], route(*logs)[0]) == (1, 2)


def test_a_design_that_overflows_or_never_routes_does_not_fit(route):
    with pytest.raises(routing.Overflow, match="6,000 of 5,280") as caught:
        route(router_log(6000, "ERROR: Unable to place cell"))
    assert caught.value.used.luts == 6000
    with pytest.raises(routing.Overflow, match="too crowded"):
        route(CROWDED, CROWDED, CROWDED)
    with pytest.raises(routing.Overflow, match="too crowded"):
        route(router_log(ending="ERROR: it was stopped after 1164 s"))


def test_the_bitstream_level_says_what_it_needs(monkeypatch):
    with pytest.raises(BadInput, match="--level rtl"):
        gate_level.check_possible(load_board("tangnano9k"))
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(BadInput, match="apt install fpga-icestorm"):
        gate_level.check_possible(ICEBREAKER)


def test_the_users_own_tool_wins(fake_program, monkeypatch, tmp_path):
    fake_program("my-packer", 'echo "ERROR: mine got $1"; exit 3')
    monkeypatch.setenv("ICEPACK", "my-packer")
    with pytest.raises(tools.ToolFailed, match="mine got x"):
        Ice40.packer.run(["x"], tmp_path)


@pytest.fixture
def route_with_own(fake_program, design_of, made_up_routing, monkeypatch):
    """The router offers `placers`. It succeeds with the heap placer, and else runs `script`."""

    def route(placers, script):
        fake_program(
            "my-router",
            f'''case "$*" in
            --help) echo "available: {placers}";;
            *"--placer heap"*) echo "{routed(41)}";;
            *) {script};;
            esac''',
        )
        monkeypatch.setenv("NEXTPNR_ICE40", "my-router")
        return routing.best_routing(
            design_of(PLAIN).folder, family_of(ICEBREAKER), DeviceSettings(), 40, 40
        )

    return route


def test_an_older_router_is_not_asked_for_the_static_placer(route_with_own):
    best, notes = route_with_own("sa, heap; default: heap", "exit 1")
    assert (best.seed, notes) == (1, [])


def test_a_placement_that_never_settles_gives_way_to_the_other_placer(route_with_own):
    endless = f'echo "{router_log()}"; yes "iter=1 steplen=2" | head -5000; exec sleep 600'
    best, notes = route_with_own("sa, heap, static", endless)
    assert best.seed == 2 and "does not settle" in notes[0]


def test_seeds_run_side_by_side_and_those_not_needed_are_stopped(route_with_own, monkeypatch):
    monkeypatch.setattr(routing, "_spare_routers", lambda family: 3)
    script = f"""case "$*" in
        *"--seed 1"*) until [ -e third ]; do sleep 0.01; done; rm third; echo "{routed(30)}";;
        *"--seed 2"*) echo "{routed(41)}";;
        *) touch third; exec sleep 600;;
        esac"""
    assert route_with_own("sa, heap, static", script)[0].seed == 2


def test_the_gowin_router_is_never_asked_for_the_static_placer(tmp_path):
    assert routing._placer(family_of(load_board("tangnano9k")), tmp_path) == "heap"


def test_slow_block_ram_limits_an_ecp5s_clock(tmp_path):
    family = family_of(load_board("ulx3s-25f"))
    for mode, mhz in ("NORMAL", 160), ("READBEFOREWRITE", 139.1):
        (tmp_path / "routed.config").write_text(f"enum: EBR0.DP16KD.WRITEMODE_A {mode}\n")
        assert family.finish_routing(tmp_path / "routed.json", 160) == pytest.approx(mhz, abs=0.01)


def test_a_design_that_overflows_is_stopped_at_once(route_with_own):
    with pytest.raises(routing.Overflow, match="6,000 of 5,280"):
        route_with_own("sa, heap, static", f'echo "{router_log(6000)}"; exec sleep 600')


def test_routing_that_never_ends_is_stopped(route_with_own, monkeypatch):
    monkeypatch.setattr(routing, "_LEAST_TIMEOUT", -10_000)
    with pytest.raises(routing.Overflow, match="too crowded"):
        route_with_own("sa, heap, static", f'echo "{router_log()}"; exec sleep 600')


def test_gowin_synthesis_is_not_offered_the_ram_that_nextpnr_cannot_time():
    script = "\n".join(family_of(load_board("tangnano9k")).synthesis())
    assert re.findall(r"ram block \$__GOWIN_(\w+)_", script) == ["SP", "SDP"]
