// A simulated board: the link's Verilog, around a core from core_pins.cpp or store.cpp.
#include <cstring>

#include "core_pins.h"
#include "design.h"
#include "uart.h"

struct LinkedBoard : Board {
    Design link;
    void *core;
    CoreCycle core_cycle;
    CorePins pins = {};
    decltype(link.core_m_axis_tdata) logit = {};

    LinkedBoard(void *core, CoreCycle core_cycle, uint32_t step)
        : core(core), core_cycle(core_cycle) {
        link.step[0] = step;
        pins.s_data = link.core_s_axis_tdata;
        pins.m_data = logit;
    }

    bool cycle(bool rx, bool locked) override {
        // Each side sees the other as it was before the edge.
        link.rx[0] = rx;
        link.locked[0] = locked;
        link.core_s_axis_tready[0] = pins.s_ready;
        link.core_m_axis_tvalid[0] = pins.m_valid;
        link.core_m_axis_tlast[0] = pins.m_last;
        memcpy(link.core_m_axis_tdata, logit, sizeof logit);
        pins.rst = link.core_rst[0];
        pins.s_valid = link.core_s_axis_tvalid[0];
        pins.m_ready = link.core_m_axis_tready[0];
#if PROGRAM
        link.store_verdict[0] = pins.store_verdict;
        link.store_identity[0] = pins.store_identity;
        pins.store_rst = link.store_rst[0];
#endif
        core_cycle(core, &pins);
        link.tick();
        return link.tx[0];
    }
};

extern "C" Board *board_open(void *core, CoreCycle core_cycle, uint32_t step) {
    return new LinkedBoard(core, core_cycle, step);
}
