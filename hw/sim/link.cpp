// A simulated board: the link's Verilog, around a core from core_pins.cpp or store.cpp.
#include <cstring>

#include "board.h"
#include "core_pins.h"
#include "design.h"

struct LinkedBoard : Board {
    Design link;
    void *core;
    CoreCycle core_cycle;
    CorePins wires = {};
    decltype(link.core_m_axis_tdata) logit = {};

    LinkedBoard(void *core, CoreCycle core_cycle, uint32_t step)
        : core(core), core_cycle(core_cycle) {
        link.step[0] = step;
        wires.s_data = link.core_s_axis_tdata;
        wires.m_data = logit;
        spi_edge();
    }

    void cycle() override {
        // Each side sees the other as it was before the edge.
        link.rx[0] = pins.rx;
        link.locked[0] = pins.locked;
#if CAMERA
        link.camera_pclk[0] = pins.camera_pclk, link.camera_data[0] = pins.camera_data;
        link.camera_href[0] = pins.camera_href, link.camera_vsync[0] = pins.camera_vsync;
#endif
        link.core_s_axis_tready[0] = wires.s_ready;
        link.core_m_axis_tvalid[0] = wires.m_valid;
        link.core_m_axis_tlast[0] = wires.m_last;
        memcpy(link.core_m_axis_tdata, logit, sizeof logit);
        wires.rst = link.core_rst[0];
        wires.s_valid = link.core_s_axis_tvalid[0];
        wires.m_ready = link.core_m_axis_tready[0];
#if PROGRAM
        link.store_verdict[0] = wires.store_verdict;
        link.store_identity[0] = wires.store_identity;
        wires.store_rst = link.store_rst[0];
#if CAMERA
        link.store_table_data[0] = wires.store_table_data;
        link.store_table_valid[0] = wires.store_table_valid;
#endif
#endif
#if CAMERA
        tap();
#endif
        core_cycle(core, &wires);
        link.tick();
        pins.tx = link.tx[0];
#if CAMERA
        pins.camera_xclk = link.camera_xclk[0];
        pins.camera_scl = link.camera_scl[0], pins.camera_sda_oe = !link.camera_sda[0];
        pins.answer_class = link.answer_class[0];
        pins.answer_sure = link.answer_sure[0], pins.answer_valid = link.answer_valid[0];
#endif
    }

    void spi_edge() override {
#if SPI
        link.before_other_clock();
        link.spi_sck[0] = pins.spi_sck, link.spi_cs[0] = pins.spi_cs;
        link.spi_mosi[0] = pins.spi_mosi;
        link.settle();
        pins.spi_miso = link.spi_miso[0], pins.spi_miso_oe = link.spi_miso_oe[0];
#endif
    }

    // Each event is three numbers: its kind, its cycle, and its bits. See sim/camera.py.
    void tap() {
        enum { RESET, PIXEL, LOGIT };
        auto note = [&](int kind, int64_t bits) {
            if (tapping) tapped.insert(tapped.end(), {kind, int64_t(cycles), bits});
        };
        if (wires.rst > was_reset) note(RESET, 0);
        was_reset = wires.rst;
        if (wires.rst) return;
        if (wires.s_valid && wires.s_ready) note(PIXEL, *wires.s_data), sensor.taken = true;
        if (wires.m_valid && wires.m_ready) {
            int64_t bits = 0;
            memcpy(&bits, logit, sizeof logit);
            note(LOGIT, bits);
        }
    }

    uint32_t was_reset = 0;
};

extern "C" Board *board_open(void *core, CoreCycle core_cycle, uint32_t step) {
    return new LinkedBoard(core, core_cycle, step);
}
