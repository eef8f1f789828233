// A quad SPI flash, as Winbond's W25Q128JV or ISSI's IS25LP. It knows only the commands that a
// reader needs, and reports whatever their data sheets forbid. Times are in nanoseconds.
#pragma once
#include <vector>

#include "memory_pins.h"

struct Flash {
    enum Maker : uint32_t { WINBOND = 0xEF, ISSI = 0x9D };
    uint32_t maker = WINBOND, offset = 0;
    std::vector<uint8_t> contents;  // From `offset` on. The rest is erased.
    uint32_t status = 0;            // Winbond's second register is the high byte.
    bool asleep = false;
    uint32_t continuous_lanes = 0;  // 2 or 4 if the last read asked to go on without a command.
    // From the FPGA's clock edge to SCK's, and from the data pins to its input registers.
    double round_trip = 0;
    uint32_t lasting_writes = 0;
    const char *violation = nullptr;

    void cycle(MemoryPins &pins, double now, double period) {
        // Undriven pins are pulled up.
        uint32_t sent = (pins.flash_data | ~pins.flash_data_oe) & 15;
        bool select = !pins.flash_select, moves = sent != levels || select != selected;
        if (!select && !selected) {
            clock = pins.flash_clock_late, pins.flash_data_in = 15;
            return;
        }
        if (pins.flash_clock && !clock) require(!moves, "a pin changed as SCK rose");
        edge(pins.flash_clock, now);
        levels = sent;
        if (select != selected) (selected = select) ? begin(now) : end(now);
        edge(pins.flash_clock_late, now + period / 2);

        require(!(driven & pins.flash_data_oe), "the FPGA and the flash drove one pin");
        bool settled = now + period - fell >= round_trip + OUTPUT_DELAY;
        pins.flash_data_in = (settled ? output : ~output) & driven | levels & ~driven;
    }

private:
    static constexpr double OUTPUT_DELAY = 7, LEAST_PERIOD = 1e3 / 104, LEAST_DESELECT = 50;
    static constexpr double WAKE_TIME = 5e3, STATUS_WRITE_TIME = 2e6;
    enum : uint32_t {
        WRITE_STATUS = 0x01, READ_STATUS = 0x05, WRITE_ENABLE = 0x06, WRITE_STATUS_2 = 0x31,
        READ_STATUS_2 = 0x35, VOLATILE_WRITE_ENABLE = 0x50, READ_ID = 0x9F, WAKE = 0xAB,
        DUAL_READ = 0xBB, QUAD_READ = 0xEB, NOTHING = 0xFF,
    };
    bool selected = false, clock = false;
    // `clocks` counts from the start of the command, even if a continuous read leaves that out.
    uint32_t levels = 15, driven = 0, output = 0, command = NOTHING, enabled_by = NOTHING;
    uint64_t clocks = 0, received = 0, address = 0;
    double rose = -1e9, fell = 0, deselected = -1e9, awake_at = 0, idle_at = 0;

    void require(bool holds, const char *what) {
        if (!holds && !violation) violation = what;
    }

    bool is_quad() const { return status & (maker == WINBOND ? 1 << 9 : 1 << 6); }

    void begin(double now) {
        require(now - deselected >= LEAST_DESELECT, "/CS was high for too short a time");
        require(now >= awake_at, "it was selected while it was waking");
        clocks = continuous_lanes ? 8 : 0;
        command = !continuous_lanes ? NOTHING : continuous_lanes == 4 ? QUAD_READ : DUAL_READ;
    }

    void edge(bool level, double now) {
        if (level == clock) return;
        clock = level;
        if (!selected) return;
        if (!level) return fell = now, fall(now);
        require(now - rose >= LEAST_PERIOD, "SCK is too fast");
        require(is_quad() || (levels >> 2) == 3, "/WP or /HOLD was low without the QE bit");
        rose = now;
        rise(now);
    }

    uint32_t lanes() const { return command == QUAD_READ ? 4 : command == DUAL_READ ? 2 : 1; }

    void rise(double now) {
        received = received << lanes() | levels & (1 << lanes()) - 1;
        if (++clocks == 8) return decode(received & 0xFF, now);
        // The address and the mode byte of a read.
        if (lanes() > 1 && clocks == 8 + 32 / lanes()) {
            address = received >> 8 & 0xFFFFFF;
            bool goes_on = maker == WINBOND ? (received & 0x30) == 0x20 : (received & 0xF0) == 0xA0;
            continuous_lanes = goes_on ? lanes() : 0;
        }
    }

    void decode(uint32_t code, double now) {
        bool ignored = asleep ? code != WAKE : now < idle_at && code != READ_STATUS;
        command = ignored ? NOTHING : code;
        switch (command) {
        case READ_STATUS_2:
        case WRITE_STATUS_2:
        case VOLATILE_WRITE_ENABLE:
            return require(maker == WINBOND, "it got a command that only Winbond's parts take so");
        case QUAD_READ:
            return require(is_quad(), "it got a quad read without the QE bit");
        case WRITE_STATUS: case READ_STATUS: case WRITE_ENABLE: case READ_ID: case WAKE:
        case NOTHING:
            return;
        default:
            require(false, "it got a command that no reader needs");
        }
    }

    void fall(double now) {
        if (command == QUAD_READ && clocks >= 20) {
            uint64_t at = (address + (clocks - 20) / 2) % (1 << 24) - offset;
            uint32_t byte = at < contents.size() ? contents[at] : 0xFF;
            driven = 15, output = clocks % 2 ? byte : byte >> 4;
        } else if (command == READ_STATUS || command == READ_STATUS_2 || command == READ_ID) {
            uint32_t first = status & 0xFC | (enabled_by == WRITE_ENABLE) << 1 | (now < idle_at);
            uint32_t byte = command == READ_ID ? maker : command == READ_STATUS ? first : status >> 8;
            driven = 2, output = byte << 1 >> (7 - clocks % 8);
        }
    }

    void end(double now) {
        driven = 0, deselected = now;
        if (command == WAKE && asleep) asleep = false, awake_at = now + WAKE_TIME;
        if (command == WRITE_STATUS || command == WRITE_STATUS_2) {
            require(clocks == 16 && enabled_by != NOTHING, "a status write was malformed");
            uint32_t place = command == WRITE_STATUS ? 0 : 8;
            status = status & ~(0xFF << place) | (received & 0xFF) << place;
            if (enabled_by == WRITE_ENABLE) lasting_writes++, idle_at = now + STATUS_WRITE_TIME;
            enabled_by = NOTHING;
        }
        if (command == WRITE_ENABLE || command == VOLATILE_WRITE_ENABLE) enabled_by = command;
    }
};
