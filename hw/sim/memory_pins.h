// The pins between an FPGA and its memories, over one cycle of its clock.
#pragma once
#include <cstdint>

// The order is that of PIN_GROUPS in sim/memories.py. A bus has its lowest pin in bit 0.
struct MemoryPins {
    uint32_t flash_select = 1;
    // SCK in the first and the second half of the cycle.
    uint32_t flash_clock = 0, flash_clock_late = 0;
    uint32_t flash_data = 0, flash_data_oe = 0;
    uint32_t sdram_clock_enable = 1, sdram_select = 0;
    uint32_t sdram_ras = 1, sdram_cas = 1, sdram_write = 1, sdram_mask = 0;
    uint32_t sdram_bank = 0, sdram_address = 0, sdram_data = 0, sdram_data_oe = 0;
    // What the FPGA's input registers find on the data pins at the end of the cycle.
    uint32_t flash_data_in = 0, sdram_data_in = 0;
};

using MemoriesCycle = void (*)(void *memories, MemoryPins *pins);
