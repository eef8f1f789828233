// A board's flash and SDRAM, for simulations at any level. sim/memories.py makes these calls.
#include <cstddef>

#include "flash.h"
#include "sdram.h"

struct Memories {
    Flash flash;
    Sdram sdram;
    double period = 0;
    uint64_t cycles = 0;
};

extern "C" {
Memories *memories_open(double period) {
    auto *memories = new Memories;
    memories->period = period;
    return memories;
}

void memories_close(Memories *memories) { delete memories; }

void flash_fit(Memories *memories, uint32_t maker, uint32_t status, bool asleep,
               uint32_t continuous_lanes, double round_trip) {
    Flash &flash = memories->flash;
    flash.maker = maker, flash.status = status, flash.asleep = asleep;
    flash.continuous_lanes = continuous_lanes, flash.round_trip = round_trip;
}

void flash_write(Memories *memories, uint32_t offset, const uint8_t *data, size_t size) {
    memories->flash.offset = offset;
    memories->flash.contents.assign(data, data + size);
}

uint32_t flash_status(Memories *memories) { return memories->flash.status; }

uint32_t flash_lasting_writes(Memories *memories) { return memories->flash.lasting_writes; }

const char *flash_violation(Memories *memories) { return memories->flash.violation; }

void sdram_fit(Memories *memories, uint32_t column_bits, uint32_t row_bits, uint32_t stuck_bits) {
    Sdram &sdram = memories->sdram;
    sdram.column_bits = column_bits, sdram.row_bits = row_bits, sdram.stuck_bits = stuck_bits;
}

const char *sdram_violation(Memories *memories) { return memories->sdram.violation; }

void memories_cycle(Memories *memories, MemoryPins *pins) {
    double now = memories->cycles++ * memories->period;
    memories->flash.cycle(*pins, now, memories->period);
    if (memories->sdram.row_bits) memories->sdram.cycle(*pins, now, memories->period);
}
}
