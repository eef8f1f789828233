// The weight store's Verilog, with the registers of its I/O cells, between a core and the models
// of the memories. To the link it looks like a core.
#include <cstring>

#include "core_pins.h"
#include "design.h"
#include "memory_pins.h"

struct StoredCore {
    Design store;
    void *core, *memories;
    CoreCycle core_cycle;
    MemoriesCycle memories_cycle;
    MemoryPins pins;
};

// What the pins will carry in the next cycle.
static void register_outputs(const Design &store, MemoryPins &pins) {
    pins.flash_select = !*store.flash_select;
    pins.flash_clock = FULL_RATE_FLASH ? 0 : *store.flash_clock;
    pins.flash_clock_late = *store.flash_clock;
    pins.flash_data = *store.flash_data_o, pins.flash_data_oe = *store.flash_data_oe;
#if SDRAM
    pins.sdram_ras = !*store.sdram_ras, pins.sdram_cas = !*store.sdram_cas;
    pins.sdram_write = !*store.sdram_write, pins.sdram_mask = *store.sdram_mask;
    pins.sdram_bank = *store.sdram_bank, pins.sdram_address = *store.sdram_address;
    pins.sdram_data = *store.sdram_data_o, pins.sdram_data_oe = *store.sdram_data_oe;
#endif
}

extern "C" {
StoredCore *store_open(void *core, CoreCycle core_cycle, void *memories,
                       MemoriesCycle memories_cycle, uint32_t engine) {
    auto *s = new StoredCore{{}, core, memories, core_cycle, memories_cycle};
    *s->store.engine = engine;
    return s;
}

void store_close(StoredCore *s) { delete s; }

void store_cycle(StoredCore *s, CorePins *wires) {
    Design &store = s->store;
    // Each side sees the others as they were before the edge.
    *store.rst = wires->store_rst, *store.core_rst = wires->rst;
    *store.core_resident_tready = wires->resident.ready;
    *store.core_streamed_tready = wires->streamed.ready;
    wires->resident.data = store.core_resident_tdata;
    wires->resident.valid = *store.core_resident_tvalid;
    wires->streamed.data = store.core_streamed_tdata;
    wires->streamed.valid = *store.core_streamed_tvalid;
    s->core_cycle(s->core, wires);

    s->memories_cycle(s->memories, &s->pins);
    register_outputs(store, s->pins);
    store.tick();
    *store.flash_data_i = s->pins.flash_data_in;
#if SDRAM
    *store.sdram_data_i = s->pins.sdram_data_in;
#endif
    wires->store_verdict = *store.verdict, wires->store_identity = *store.identity;
#if TABLE
    wires->store_table_data = *store.table_data, wires->store_table_valid = *store.table_valid;
#endif
}
}
