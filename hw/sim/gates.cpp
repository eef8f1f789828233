// A simulated board from a gate-level netlist, which sim/event_driven.py lays out as arrays.
//
// A node is evaluated only when an input of it has changed. While the serial line crawls, almost
// nothing does, so this beats compiled code many times over, and needs no compiling per design.
#include <cstddef>
#include <cstring>
#include <vector>

#include "board.h"
#include "memory_pins.h"

enum Kind : uint32_t { INPUT, LUT, MULTIPLY, READ, REGISTER, WRITE, PROBE };

// Nodes come after all that drive them, then the clocked ones. Each port is a bit of a word.
struct Node {
    uint64_t inputs, outputs;
    uint64_t value;  // A LUT's table, or where a memory starts.
    Kind kind;
    uint32_t first_net;
    // INPUT: its width. MULTIPLY: the widths of a and b, and whether they are signed.
    // REGISTER: whether it also takes its input before an edge of another clock.
    // READ: the memory's depth. WRITE: that, the width of the address, and the bits to write.
    uint32_t a, b, c, d;
    uint32_t first_port, end_port;  // WRITE: its memory's nodes, in `ports`.
};

static uint64_t low_bits(uint64_t word, uint32_t count) { return word & ~(~0ull << count); }

static uint64_t extended(uint64_t word, uint32_t width, bool is_signed) {
    return is_signed ? int64_t(word << (64 - width)) >> (64 - width) : low_bits(word, width);
}

struct GateBoard : Board {
    // The first nodes are the inputs of Pins, and then the memories' data pins. The last are the
    // other fields of MemoryPins, and then the outputs of Pins.
    void *memories;
    MemoriesCycle memories_cycle;
    std::vector<Node> nodes;
    // A net's sinks run from sinks[starts[net]]. Each is a node's number times 64, plus its bit.
    std::vector<uint32_t> starts, sinks, ports;
    std::vector<uint64_t> memory, stale, stale_groups;

    void mark(uint32_t node) {
        stale[node / 64] |= 1ull << node % 64;
        stale_groups[node / 4096] |= 1ull << node / 64 % 64;
    }

    void drive(Node &node, uint64_t outputs) {
        uint64_t changed = node.outputs ^ outputs;
        node.outputs = outputs;
        for (; changed; changed &= changed - 1) {
            uint32_t net = node.first_net + __builtin_ctzll(changed);
            for (uint32_t at = starts[net], end = starts[net + 1]; at < end; at++) {
                nodes[sinks[at] / 64].inputs ^= 1ull << sinks[at] % 64;
                mark(sinks[at] / 64);
            }
        }
    }

    void evaluate(uint32_t number) {
        Node &n = nodes[number];
        if (n.kind == LUT) {
            drive(n, n.value >> n.inputs & 1);
        } else if (n.kind == REGISTER) {
            if (n.inputs != n.outputs) flipping[n.a].push_back({number, 0});
        } else if (n.kind == MULTIPLY) {
            uint64_t product = extended(n.inputs, n.a, n.c) * extended(n.inputs >> n.a, n.b, n.c);
            drive(n, low_bits(product, n.d));
        } else if (n.kind == READ) {
            drive(n, n.inputs < n.a ? memory[n.value + n.inputs] : 0);
        } else if (n.kind == WRITE && n.inputs & 1) {
            writing.push_back(number);
        }
    }

    // Its inputs are the enable, the address and then the data, for `d` bits from bit `c` up.
    void write(const Node &n) {
        uint64_t address = low_bits(n.inputs >> 1, n.b);
        if (address >= n.a) return;
        uint64_t &word = memory[n.value + address];
        uint64_t flips = low_bits(word >> n.c ^ n.inputs >> (1 + n.b), n.d) << n.c;
        word ^= flips;
        for (uint32_t at = n.first_port; flips && at < n.end_port; at++) mark(ports[at]);
    }

    void settle() {
        for (size_t group = 0; group < stale_groups.size(); group++) {
            while (stale_groups[group]) {
                uint32_t bit = __builtin_ctzll(stale_groups[group]), word = group * 64 + bit;
                while (stale[word]) {
                    uint32_t node = word * 64 + __builtin_ctzll(stale[word]);
                    stale[word] &= stale[word] - 1;
                    evaluate(node);
                }
                stale_groups[group] &= ~(1ull << bit);
            }
        }
    }

    void drive_input(int number, uint32_t value) {
        drive(nodes[number], low_bits(value, nodes[number].a));
    }

    void run_memories() {
        constexpr size_t count = offsetof(MemoryPins, flash_data_in) / sizeof(uint32_t);
        uint32_t outputs[count];
        for (size_t at = 0; at < count; at++)
            outputs[at] = nodes.end()[at - count - OUTPUT_PINS].inputs;
        MemoryPins wires;
        memcpy(&wires, outputs, sizeof outputs);
        memories_cycle(memories, &wires);
        drive_input(INPUT_PINS, wires.flash_data_in);
        drive_input(INPUT_PINS + 1, wires.sdram_data_in);
        settle();
    }

    void exchange_pins() {
        uint32_t words[INPUT_PINS + OUTPUT_PINS];
        memcpy(words, &pins, sizeof words);
        for (int at = 0; at < INPUT_PINS; at++) drive_input(at, words[at]);
        settle();
        for (int at = 0; at < OUTPUT_PINS; at++)
            words[INPUT_PINS + at] = nodes.end()[at - OUTPUT_PINS].inputs;
        memcpy(&pins, words, sizeof words);
    }

    // Every register is read before any changes. One may be listed twice, or have settled back.
    void flip(int first_list) {
        for (int list = first_list; list < 2; list++)
            for (auto &[number, value] : flipping[list]) value = nodes[number].inputs;
        for (int list = first_list; list < 2; list++) {
            for (auto [number, value] : flipping[list]) drive(nodes[number], value);
            flipping[list].clear();
        }
    }

    void cycle() override {
        exchange_pins();
        if (memories) run_memories();
        for (uint32_t number : writing)
            if (nodes[number].inputs & 1) write(nodes[number]);
        writing.clear();
        flip(0);
    }

    void spi_edge() override {
        settle();
        flip(1);
        exchange_pins();
    }

private:
    // Those of the design's clock, and those of every event.
    std::vector<std::pair<uint32_t, uint64_t>> flipping[2];
    std::vector<uint32_t> writing;
};

extern "C" Board *board_open(const Node *nodes, size_t node_count, const uint32_t *starts,
                             size_t start_count, const uint32_t *sinks, size_t sink_count,
                             const uint32_t *ports, size_t port_count, const uint64_t *memory,
                             size_t word_count, void *memories, MemoriesCycle memories_cycle) {
    auto *board = new GateBoard;
    board->memories = memories, board->memories_cycle = memories_cycle;
    board->nodes.assign(nodes, nodes + node_count);
    board->starts.assign(starts, starts + start_count);
    board->sinks.assign(sinks, sinks + sink_count);
    board->ports.assign(ports, ports + port_count);
    board->memory.assign(memory, memory + word_count);
    board->stale.resize(node_count / 64 + 1);
    board->stale_groups.resize(node_count / 4096 + 1);
    for (uint32_t number = 0; number < node_count; number++) {
        Node &node = board->nodes[number];
        uint64_t initial = node.outputs;
        node.outputs = 0;
        board->drive(node, initial);
        board->mark(number);
    }
    return board;
}
