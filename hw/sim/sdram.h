// A 16-bit SDR SDRAM with bursts of one word. It reports whatever the data sheet of the slowest
// part on a board forbids. Its clock rises just before the end of each cycle of the FPGA's.
// Times are in nanoseconds.
#pragma once
#include <vector>

#include "memory_pins.h"

struct Sdram {
    uint32_t column_bits = 0, row_bits = 0;
    uint32_t stuck_bits = 0;  // Data pins that always read as high.
    const char *violation = nullptr;

    void cycle(MemoryPins &pins, double now, double period) {
        uint32_t due = pending[++cycles % 4];
        pending[cycles % 4] = 0;
        require(!(due && pins.sdram_data_oe), "the FPGA and the SDRAM drove the data pins");
        pins.sdram_data_in = (due ? due : pins.sdram_data_oe ? pins.sdram_data : 0) & 0xFFFF;
        pins.sdram_data_in |= stuck_bits;

        uint32_t command = pins.sdram_ras << 2 | pins.sdram_cas << 1 | pins.sdram_write;
        if (command == NOTHING || pins.sdram_select) return;
        require(pins.sdram_clock_enable, "it got a command with CKE low");
        require(now >= POWER_UP, "it got a command too soon after power-on");
        require(period >= LEAST_PERIOD, "the clock is too fast for a read's round trip");
        require(now - refreshed >= REFRESH_TIME, "a command came during a refresh");
        require(cycles - mode_set >= 2, "a command came too soon after the mode was set");
        Bank &bank = banks[pins.sdram_bank];
        if (command == READ || command == WRITE) return access(command, bank, pins, now);
        if (command == ACTIVATE) return activate(bank, pins.sdram_address, now);
        if (command == PRECHARGE) {
            for (Bank &each : banks)
                if (&each == &bank || pins.sdram_address >> 10 & 1) precharge(each, now);
            return;
        }
        for (Bank &each : banks) require_closed(each, now);
        if (command == REFRESH) {
            lapses += now - refreshed > REFRESH_INTERVAL;
            refreshed = now, refreshes++;
        } else if (command == SET_MODE) {
            require(refreshes >= 8, "the mode was set before eight refreshes");
            require(pins.sdram_address == CAS_LATENCY << 4 && !pins.sdram_bank, "the mode is wrong");
            mode_set = cycles;
        } else {
            require(false, "it got a command that no reader needs");
        }
    }

private:
    // /RAS, /CAS and /WE.
    enum : uint32_t { SET_MODE, REFRESH, PRECHARGE, ACTIVATE, WRITE, READ, NOTHING = 7 };
    static constexpr uint32_t CAS_LATENCY = 3, VALID = 1 << 16;
    static constexpr double POWER_UP = 200e3, LEAST_PERIOD = 7.7, REFRESH_INTERVAL = 64e6 / 8192;
    static constexpr double PRECHARGE_TIME = 20, ACTIVATE_TIME = 20, WRITE_RECOVERY = 20;
    static constexpr double REFRESH_TIME = 70, LEAST_OPEN = 45, ROW_CYCLE = 67.5, BANK_TO_BANK = 15;

    // A bank's state is unknown until its first precharge.
    struct Bank {
        bool open = true;
        uint32_t row = 0;
        double opened = 0, closed = 0, written = 0;
    } banks[4];
    struct Row {
        std::vector<uint16_t> words;
        uint64_t lapses = 0;  // The count when it was last written.
    };
    std::vector<Row> rows;
    uint32_t pending[4] = {};
    uint64_t cycles = 0, mode_set = 0, refreshes = 0, lapses = 0;
    double refreshed = 0, activated = 0;

    void require(bool holds, const char *what) {
        if (!holds && !violation) violation = what;
    }

    void require_closed(const Bank &bank, double now) {
        require(!bank.open, "a command needed a bank that was still open");
        require(now - bank.closed >= PRECHARGE_TIME, "a command came during a precharge");
    }

    void activate(Bank &bank, uint32_t row, double now) {
        require(mode_set, "a row was opened before the mode was set");
        require_closed(bank, now);
        require(now - bank.opened >= ROW_CYCLE && now - activated >= BANK_TO_BANK,
                "two rows were opened too close together");
        bank.open = true, bank.row = row, bank.opened = activated = now;
    }

    void precharge(Bank &bank, double now) {
        if (!bank.open) return;
        require(now - bank.opened >= LEAST_OPEN, "a row was closed too soon after it was opened");
        require(now - bank.written >= WRITE_RECOVERY, "a row was closed too soon after a write");
        bank.open = false, bank.closed = now;
    }

    void access(uint32_t command, Bank &bank, const MemoryPins &pins, double now) {
        require(bank.open && now - bank.opened >= ACTIVATE_TIME, "a row was used before it was open");
        require(!(pins.sdram_address >> 10 & 1), "it was asked to precharge by itself");
        require(!pins.sdram_mask, "the data pins were masked");
        rows.resize(4 << row_bits);
        Row &row = rows[(&bank - banks) << row_bits | bank.row];
        row.words.resize(1 << column_bits, 0xDEAD);
        uint16_t &word = row.words[pins.sdram_address % row.words.size()];
        if (command == WRITE) {
            require(pins.sdram_data_oe, "a write had no data");
            word = pins.sdram_data, row.lapses = lapses, bank.written = now;
        } else {
            require(row.lapses == lapses && now - refreshed <= REFRESH_INTERVAL,
                    "a word was read after a refresh had come late");
            pending[(cycles + CAS_LATENCY) % 4] = VALID | word;
        }
    }
};
