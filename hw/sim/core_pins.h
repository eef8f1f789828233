// The wires between the link and the core. Each is compiled alone, so that the core is compiled
// once for all its simulations, and costs nothing while it waits for the slow serial line.
#pragma once
#include <cstdint>

struct ProgramStream {
    const uint32_t *data;
    uint32_t valid, ready;
};

struct CorePins {
    uint32_t rst, s_valid, m_ready;
    const uint32_t *s_data;
    uint32_t s_ready, m_valid, m_last;
    uint32_t *m_data;
    // Only where a weight store feeds the core: see store.cpp.
    ProgramStream resident, streamed;
    uint32_t store_rst, store_verdict, store_identity, store_table_data, store_table_valid;
};

// Takes the inputs, makes a clock edge, and gives the outputs that follow it.
using CoreCycle = void (*)(void *core, CorePins *pins);
