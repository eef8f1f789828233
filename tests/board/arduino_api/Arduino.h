// The part of the Arduino API that the sketch uses. Its pins lead to ../arduino.py.
#pragma once
#include <stdint.h>
#include <string.h>

#include <string>

extern "C" {
struct Wires {
    void (*transfer)(uint8_t *bytes, int count, uint32_t hz);
    void (*write)(uint8_t byte);
    int (*read)();
    uint32_t (*millis)();
    void (*delay)(uint32_t ms);
};
}
inline Wires wires;
inline std::string printed;

enum { LOW, HIGH, OUTPUT = 1, SS = 10, MSBFIRST = 1, SPI_MODE0 = 0 };
#define F(text) (text)

inline bool is_output, is_selected;
inline void pinMode(int pin, int mode) { is_output = pin == SS && mode == OUTPUT; }
inline void digitalWrite(int pin, int level) { is_selected = pin == SS && level == LOW; }
inline uint32_t millis() { return wires.millis(); }
inline void delay(uint32_t ms) { wires.delay(ms); }

inline struct {
    void begin(long) {}
    void print(const char *text) { printed += text; }
    void println(const char *text) { printed += std::string(text) + "\n"; }
    void println(int number) { printed += std::to_string(number) + "\n"; }
} Serial;

inline struct Uart {
    void begin(long) {}
    void write(uint8_t byte) { wires.write(byte); }
    int read() { return wires.read(); }
} Serial1;

void setup();
void loop();

extern "C" const char *run_sketch(Wires given, int loops) {
    wires = given;
    setup();
    while (loops--) loop();
    return printed.c_str();
}
