// A sensor's model with no design: this plays a waveform on its I2C pins, and records a frame.
#include "sensor.h"

extern "C" size_t record(bool is_ov7670, int xclk_cycles, const uint8_t *i2c, size_t steps,
                         const uint8_t *scene, const int32_t *shape, uint8_t *bytes, size_t most) {
    Sensor sensor;
    Pins pins;
    sensor.is_ov7670 = is_ov7670, sensor.plugged = true, sensor.cycle_ns = 1000 / 48.;
    sensor.power_on();
    int rows = shape[0], columns = shape[1], channels = shape[2];
    sensor.queue.push_back({{scene, scene + rows * columns * channels}, rows, columns, channels});
    size_t count = 0, frames = 0;
    for (size_t cycle = 0, step; (step = cycle / 64) < steps + 80000 && frames < 2; cycle++) {
        Pins before = pins;
        pins.camera_xclk = cycle % xclk_cycles < xclk_cycles / 2;
        if (step < steps) pins.camera_scl = i2c[step] >> 1, pins.camera_sda_oe = !(i2c[step] & 1);
        sensor.step(pins, cycle);
        if (step < steps) continue;
        frames += before.camera_vsync != pins.camera_vsync && pins.camera_vsync == is_ov7670;
        if (frames == 1 && pins.camera_href && pins.camera_pclk > before.camera_pclk && count < most)
            bytes[count++] = pins.camera_data;
    }
    return count;
}
