// An OV7670 or an HM01B0, at its pins. It sends what its registers say, on a clock of its own.
//
// It knows the registers that decide the clocks, the size, the format and the sync pins. Those for
// exposure, gain and colour are stored and do nothing: a scene comes out as it was put in.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <deque>
#include <vector>

#include "pins.h"

// As in sim/sensor.py.
enum Fault : int32_t { NONE, LOST_BYTES, EXTRA_BYTES, LOST_LINES, EXTRA_LINES, CUT, RESTART };

struct Frame {
    std::vector<uint8_t> scene;
    int32_t rows = 0, columns = 0, channels = 0;
    Fault fault = NONE;
    int32_t line = 0, count = 0;
    int32_t number = -1;
};

struct SentFrame {
    double start;  // In cycles of the design's clock, as all times are.
    int64_t number;
};

// The receiving half of an I2C peripheral. Returns true when `message` is whole.
struct I2c {
    std::vector<uint8_t> message;
    double shortest_level = INFINITY;

    bool step(bool scl, bool sda, double now) {
        bool stopped = false;
        if (scl && was_scl && sda != was_sda) {
            stopped = sda && listening && bits <= 1;
            if ((listening = !sda)) message.clear(), bits = 0;
        } else if (scl != was_scl) {
            shortest_level = std::min(shortest_level, now - last_edge);
            last_edge = now;
            if (scl && bits < 8) shifter = shifter << 1 | sda;
            // The ninth bit is the sensor's own: a controller that drives it low is at fault.
            if (scl && ++bits == 9) message.push_back(shifter), bits = 0, listening &= sda;
        }
        was_scl = scl, was_sda = sda;
        return stopped;
    }

private:
    bool was_scl = true, was_sda = true, listening = false;
    int bits = 0;
    uint8_t shifter = 0;
    double last_edge = -INFINITY;
};

struct Sensor {
    bool is_ov7670 = true, plugged = false;
    // With `patient`, a scene stays until `taken` says that a frame of it went into the core.
    bool patient = false, taken = false;
    double cycle_ns = 0, drift = 1, phase = 0;
    std::deque<Frame> queue;
    std::vector<SentFrame> sent;
    uint64_t random = 1;

    void power_on() {
        registers.assign(0x10000, 0);
        auto &r = registers;
        if (is_ov7670) {
            r[0x11] = 0x80, r[0x3A] = 0x0D, r[0x40] = 0xC0, r[0x6B] = 0x0A, r[0x72] = 0x11;
            r[0x17] = 0x11, r[0x18] = 0x61, r[0x32] = 0x80, r[0x19] = 0x03, r[0x1A] = 0x7B;
        } else {
            r[0x0340] = 0x02, r[0x0341] = 0x32, r[0x0342] = 0x01, r[0x0343] = 0x72;
            r[0x0383] = r[0x0387] = 1, r[0x3059] = 0x02, r[0x3060] = 0x0A, r[0x3068] = 0x20;
        }
        held = registers;
        bus = I2c();
        line = tick = 0;
        decode();
    }

    void step(Pins &pins, double now) {
        if (!plugged) {
            pins.camera_pclk = pins.camera_vsync = 1;  // The FPGA's pull-ups.
            pins.camera_href = 0;
            return;
        }
        if (pins.camera_xclk > was_xclk) xclk_period = now - last_xclk, last_xclk = now;
        was_xclk = pins.camera_xclk;
        double period = xclk_period * cycle_ns;
        bool clocked = now - last_xclk <= xclk_period && period >= (is_ov7670 ? 20.8 : 27.7) &&
                       period <= (is_ov7670 ? 100.1 : 333.4);
        if (!clocked) return;
        if (bus.step(pins.camera_scl, pins.camera_sda || !pins.camera_sda_oe, now)) receive(now);
        // Its core stops beyond 24 MHz, or 6.
        if (!mode.on || period * mode.core_divider < (is_ov7670 ? 41.6 : 166.6)) {
            pins.camera_href = 0, pins.camera_vsync = is_ov7670;
            return;
        }

        // A period begins with PCLK's fall. Around it the other pins are in doubt, and so is PCLK
        // itself around each edge.
        double pclk_ns = period * mode.pclk_divider / drift;
        if ((phase += cycle_ns / pclk_ns) >= 1) phase -= 1, advance(now);
        double since = phase * pclk_ns, until = pclk_ns - since;
        bool pclk = phase >= 0.5;
        if (std::min({since, until, std::abs(since - until) / 2}) < JITTER_NS) pclk = noise() & 1;
        bool settled = since > SKEW_NS + OUTPUT_NS && until > SKEW_NS;
        pins.camera_pclk = (pclk && (href || !mode.gated)) != mode.inverted_pclk;
        pins.camera_data = settled ? data : noise() & 0xFF;
        pins.camera_href = href != mode.inverted_href;
        pins.camera_vsync = vsync != mode.inverted_vsync;
    }

private:
    static constexpr double JITTER_NS = 2, SKEW_NS = 5, OUTPUT_NS = 5;
    static constexpr double RESET_NS = 1e6, SHORTEST_SCL_NS = 1300;

    enum Format { GREY, YUYV, UYVY, RGB565, OTHER };
    struct Mode {
        bool on, gated, inverted_pclk, inverted_href, inverted_vsync, mirrored, flipped, full_range;
        double core_divider, pclk_divider;
        int rows, columns, line_ticks, frame_lines, first_line, vsync_lines;
        Format format;
    } mode = {};

    I2c bus;
    std::vector<uint8_t> registers, held;
    Frame frame;
    uint32_t was_xclk = 0;
    double last_xclk = 0, xclk_period = 0, deaf_until = 0;
    int line = 0, tick = 0;
    bool href = false, vsync = false;
    uint8_t data = 0;

    uint64_t noise() { return random ^= random << 13, random ^= random >> 7, random ^= random << 17; }

    void receive(double now) {
        const auto &m = bus.message;
        bool is_ours = m.size() == (is_ov7670 ? 3u : 4u) && m[0] == (is_ov7670 ? 0x42 : 0x48);
        if (!is_ours || now < deaf_until || bus.shortest_level * cycle_ns < SHORTEST_SCL_NS) return;
        int at = is_ov7670 ? m[1] : m[1] << 8 | m[2];
        registers[at] = m.back();
        if (is_ov7670 ? at == 0x12 && m.back() & 0x80 : at == 0x0103) {
            deaf_until = now + RESET_NS / cycle_ns;
            return power_on();
        }
        // An HM01B0 takes its frame's timing over only when it is told to.
        if (at == 0x0104) held = registers;
        decode();
    }

    void decode() { is_ov7670 ? decode_ov7670() : decode_hm01b0(); }

    void decode_ov7670() {
        const auto &r = registers;
        static const int pll[] = {1, 4, 6, 8};
        int divider = r[0x11] & 0x40 ? 1 : std::max((r[0x11] & 0x3F) + 1, 2);
        bool downsampled = r[0x0C] & 0x04, divided = r[0x3E] & 0x10;
        int across = downsampled ? r[0x72] & 3 : 0, down = downsampled ? r[0x72] >> 4 & 3 : 0;
        int slower = divided ? r[0x3E] & 7 : 0;
        int left = r[0x17] << 3 | (r[0x32] & 7), right = r[0x18] << 3 | (r[0x32] >> 3 & 7);
        int top = r[0x19] << 2 | (r[0x03] & 3), bottom = r[0x1A] << 2 | (r[0x03] >> 2 & 3);
        bool is_565 = (r[0x12] & 0x3D) == 0x04 && (r[0x40] & 0x30) == 0x10 && !(r[0x8C] & 2);
        Format yuv = r[0x3A] & 0x08 ? UYVY : YUYV;
        mode.on = !(r[0x09] & 0x10) && slower == across && (!divided || (r[0x73] & 15) == slower);
        mode.core_divider = double(divider) / pll[r[0x6B] >> 6];
        mode.pclk_divider = mode.core_divider * (1 << slower);
        mode.gated = r[0x15] & 0x20, mode.inverted_pclk = r[0x15] & 0x10;
        mode.inverted_href = r[0x15] & 0x48, mode.inverted_vsync = r[0x15] & 0x02;
        mode.mirrored = r[0x1E] & 0x20, mode.flipped = r[0x1E] & 0x10;
        mode.full_range = r[0x40] >> 6 == 3;
        mode.columns = (right - left + 784) % 784 >> across;
        mode.rows = std::max(bottom - top, 0) >> down;
        mode.line_ticks = 784 * 2 << down >> slower, mode.frame_lines = 510 >> down;
        mode.first_line = 20 >> down, mode.vsync_lines = std::max(3 >> down, 1);
        mode.format = r[0x0C] & 0x48 ? OTHER : is_565 ? RGB565 : r[0x12] & 0x3D ? OTHER : yuv;
    }

    void decode_hm01b0() {
        const auto &r = registers;
        bool binned = r[0x0383] != 1 || r[0x0387] != 1 || r[0x0390];
        mode.on = (r[0x0100] & 7) == 1;
        mode.core_divider = mode.pclk_divider = 8 >> (r[0x3060] & 3);
        mode.gated = r[0x3060] & 0x20, mode.inverted_pclk = r[0x3068] & 1;
        mode.mirrored = held[0x0101] & 1, mode.flipped = held[0x0101] & 2, mode.full_range = true;
        mode.columns = 324 >> binned, mode.rows = (r[0x3010] & 1 ? 244 : 324) >> binned;
        mode.line_ticks = std::max(held[0x0342] << 8 | held[0x0343], mode.columns + 45);
        mode.frame_lines = std::max(held[0x0340] << 8 | held[0x0341], mode.rows + 16);
        mode.first_line = 8;
        mode.format = r[0x3059] & 0x60 || r[0x3011] & 1 ? OTHER : GREY;
    }

    // The next period of PCLK.
    void advance(double now) {
        if (++tick >= mode.line_ticks) {
            tick = 0;
            if (++line >= mode.frame_lines) line = 0;
            if (line == mode.first_line - 1) begin_frame();
            if (line == mode.first_line) sent.push_back({now, frame.number});
        }
        int row = line - mode.first_line, rows = mode.rows;
        int bytes = mode.columns * (is_ov7670 ? 2 : 1);
        if (frame.fault) {
            bool here = row == frame.line;
            if (frame.fault == LOST_BYTES && here) bytes -= frame.count;
            if (frame.fault == EXTRA_BYTES && here) bytes += frame.count;
            if (frame.fault == EXTRA_LINES) rows += frame.count;
            if (frame.fault == LOST_LINES && row >= frame.line && row < frame.line + frame.count)
                bytes = 0;
            if (frame.fault == CUT && (row > frame.line || (here && tick >= frame.count))) rows = 0;
            if (frame.fault == RESTART && here && tick == frame.count) {
                frame.fault = NONE, href = false;
                return power_on();
            }
        }
        href = row >= 0 && row < rows && tick < bytes;
        // The HM01B0's FVLD is given no margin on either side of the lines.
        bool within = row >= 0 && (row < rows - 1 || href);
        vsync = is_ov7670 ? line < mode.vsync_lines || (!rows && row >= 0) : within;
        data = href ? byte_at(row) : 0;
    }

    void begin_frame() {
        frame.fault = NONE;
        if (!queue.empty() && (!patient || taken)) frame = std::move(queue.front()), queue.pop_front();
        taken = false;
    }

    uint8_t byte_at(int row) {
        int column = is_ov7670 ? tick / 2 : tick;
        if (mode.mirrored) column = mode.columns - 1 - column;
        if (mode.flipped) row = mode.rows - 1 - row;
        if (mode.format == OTHER) return noise();
        int red = 0, green = 0, blue = 0;
        if (row >= 0 && row < frame.rows && column >= 0 && column < frame.columns) {
            const uint8_t *pixel = &frame.scene[(row * frame.columns + column) * frame.channels];
            red = pixel[0], green = pixel[frame.channels / 2], blue = pixel[frame.channels - 1];
        }
        int value = (19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16;
        if (mode.format == RGB565)
            value = tick & 1 ? (green << 3 & 0xE0) | blue >> 3 : (red & 0xF8) | green >> 5;
        else if (mode.format != GREY && (tick & 1) == (mode.format == YUYV))
            value = 128 + ((tick & 2 ? red : blue) - value) / 2;
        return mode.full_range ? value : std::clamp(value, 0x10, 0xF0);
    }
};
