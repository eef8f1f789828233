"""What lies between the store and its memories: the I/O cells, and the SDRAM's clock."""

from dataclasses import replace

import pytest

from nearfab.core.board import load_board
from nearfab.core.ports import VECTORS
from nearfab.shell import bitstream
from nearfab.shell.design import write_design
from nearfab.sim import gate_level
from nearfab.sim.test_bench import write_test_bench
from nearfab.toolchain.clocks import clocks
from nearfab.toolchain.families import ecp5, family_of
from tests.hardware.reading_core import FROM_SDRAM


def test_an_ecp5_netlist_loads_its_weights_through_both_memories_pins(tmp_path):
    program = FROM_SDRAM.program.model_copy(update={"word_bytes": 4, "resident_words": 512})
    core = replace(FROM_SDRAM, program=program, resident_words=9, streamed_words=300)
    board, images = load_board(core.board), core.images(3)
    write_test_bench(core.write(tmp_path), images, core.logits(images))
    bitstream.synthesise(write_design(tmp_path, board, tmp_path, None, 50_000))
    gate_level.check_netlist(tmp_path, board, tmp_path / VECTORS)


def test_the_sdrams_clock_leads_by_four_nanoseconds_at_every_rate():
    plls = [pll for pll in clocks(family_of(load_board("ulx3s-85f")), 125) if pll.mhz > 35]
    assert len(plls) > 100
    for pll in plls:
        early, divider = ecp5._sdram_clock_settings(pll), pll.dividers["CLKOS_DIV"]
        assert early["CLKOS2_DIV"] == divider and early["CLKOS2_CPHASE"] < 128
        late = early["CLKOS2_CPHASE"] - pll.dividers["CLKOS_CPHASE"] + early["CLKOS2_FPHASE"] / 8
        assert (1 - late / divider) * 1000 / pll.mhz == pytest.approx(4, abs=0.16)
