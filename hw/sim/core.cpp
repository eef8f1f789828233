// Streams frames through the accelerator core, stalling either side at random.
#include <algorithm>

#include "design.h"

namespace {

// Whether to wait this cycle: xorshift64, against a share of its range.
bool waits(uint64_t &random, double share) {
    random ^= random << 13, random ^= random >> 7, random ^= random << 17;
    return (random >> 11) * 0x1p-53 < share;
}

// One of a shared engine's program streams. A word arrives every `pace` cycles, into a FIFO.
struct Feed {
    const uint32_t *words;
    int64_t count;
    double pace, depth;
    int64_t next;
    double ready;

    // Drives the port for this cycle, and takes the word if the core does.
    template <int N>
    void serve(uint32_t (&data)[N], uint32_t *valid, bool taken, bool stalls) {
        *valid = count && ready >= 1 && !stalls;
        for (int word = 0; *valid && word < N; word++) data[word] = words[next * N + word];
        taken &= *valid;
        if (taken) next = (next + 1) % count, ready -= 1;
        ready = std::min(ready + 1 / pace, depth);
    }
};

}  // namespace

// `pixels` holds each beat as whole 32-bit words. For every logit, `logits`, `lasts` and `cycles`
// get its bits, its TLAST and its cycle counted from the first pixel. Returns the logits received:
// fewer than `logit_count` if nothing moved for `patience` cycles.
extern "C" int64_t stream(const uint32_t *pixels, int64_t pixel_count, uint64_t *logits,
                          uint8_t *lasts, int64_t *cycles, int64_t logit_count, double input_stall,
                          double output_stall, uint32_t seed, int64_t patience,
                          const Feed *program) {
    Feed resident = program[0], streamed = program[1];
    Design *core = new Design;
    uint64_t random = (seed + 1ull) * 0x9e3779b97f4a7c15;
    const int pixel_words = sizeof core->s_axis_tdata / 4, logit_words = sizeof core->m_axis_tdata / 4;

    *core->rst = 1;
    core->tick();
    *core->rst = 0;

    int64_t sent = 0, received = 0, cycle = 0, still = 0;
    bool offering = false;
    while (received < logit_count && still++ < patience) {
        // AXI4-Stream: once a beat is offered, it stays until it is taken.
        offering = sent < pixel_count && (offering || !waits(random, input_stall));
        for (int word = 0; offering && word < pixel_words; word++)
            core->s_axis_tdata[word] = pixels[sent * pixel_words + word];
        *core->s_axis_tvalid = offering;
        *core->m_axis_tready = !waits(random, output_stall);

        // No output of the core depends on an input of the same cycle, so none needs to settle.
        if (offering && *core->s_axis_tready) {
            sent++;
            offering = false;
            still = 0;
        }
        if (*core->m_axis_tready && *core->m_axis_tvalid) {
            for (int word = 0; word < logit_words; word++)
                logits[received] |= uint64_t{core->m_axis_tdata[word]} << 32 * word;
            lasts[received] = *core->m_axis_tlast;
            cycles[received++] = cycle;
            still = 0;
        }
#if HAS_PROGRAM
        resident.serve(core->resident_tdata, core->resident_tvalid, *core->resident_tready,
                       input_stall && waits(random, input_stall));
        streamed.serve(core->streamed_tdata, core->streamed_tvalid, *core->streamed_tready,
                       input_stall && waits(random, input_stall));
#endif
        core->tick();
        cycle += sent > 0;
    }
    delete core;
    return received;
}
