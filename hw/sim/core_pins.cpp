// The core of a simulated board. None of its outputs depends on an input of the same cycle.
#include <cstring>

#include "core_pins.h"
#include "design.h"

struct Core {
    Design design;
    // The last edge changed nothing, so no later one can until an input does.
    bool at_rest = false;
    uint64_t cycles_in_reset = 0;
};

// Longer than any pipeline. A reset beyond that, as while the weights load, does nothing more.
constexpr uint64_t LONGEST_RESET = 1024;

template <size_t N> static bool update(uint32_t (&port)[N], const uint32_t *words) {
    if (!memcmp(port, words, sizeof port)) return false;
    memcpy(port, words, sizeof port);
    return true;
}

extern "C" {
Core *core_open() { return new Core; }

void core_close(Core *core) { delete core; }

void core_cycle(Core *core, CorePins *pins) {
    Design &d = core->design;
    core->cycles_in_reset = pins->rst ? core->cycles_in_reset + 1 : 0;
    if (core->cycles_in_reset > LONGEST_RESET) return;
    bool moved = update(d.rst, &pins->rst) | update(d.s_axis_tvalid, &pins->s_valid) |
                 update(d.s_axis_tdata, pins->s_data) | update(d.m_axis_tready, &pins->m_ready);
#if PROGRAM
    moved |= update(d.resident_tvalid, &pins->resident.valid) |
             update(d.resident_tdata, pins->resident.data) |
             update(d.streamed_tvalid, &pins->streamed.valid) |
             update(d.streamed_tdata, pins->streamed.data);
#endif
    if (core->at_rest && !moved) return;
    core->at_rest = !d.tick();
    pins->s_ready = d.s_axis_tready[0];
    pins->m_valid = d.m_axis_tvalid[0];
    pins->m_last = d.m_axis_tlast[0];
    memcpy(pins->m_data, d.m_axis_tdata, sizeof d.m_axis_tdata);
#if PROGRAM
    pins->resident.ready = d.resident_tready[0];
    pins->streamed.ready = d.streamed_tready[0];
#endif
}
}
