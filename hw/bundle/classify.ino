// Checks a nearfab board with a test image. Then it prints the answers of the board's camera, or
// with no camera, classifies that image once a second: put your own pixels in its place.
//
// The FPGA's pins take 3.3 V at most. An Arduino that runs at 5 V needs a level shifter.
#include "nearfab_design.h"
#include "nearfab_example.h"

// For one attempt: enough to send an image at 100 kbit/s, and for the core to answer.
const uint32_t TIMEOUT_MS = 100 + sizeof NEARFAB_EXAMPLE_IMAGE / 5 + 2 * NEARFAB_LATENCY_MS;

uint32_t milliseconds(void *) { return millis(); }

#if NEARFAB_SPI_HZ
#include <SPI.h>

const int SELECT_PIN = SS;
// A rate that jumper wires carry. Short ones manage up to NEARFAB_SPI_HZ.
const uint32_t CLOCK_HZ = NEARFAB_SPI_HZ < 8000000 ? NEARFAB_SPI_HZ : 8000000;

void exchangeBytes(void *, uint8_t *bytes, uint16_t count) {
  SPI.beginTransaction(SPISettings(CLOCK_HZ, MSBFIRST, SPI_MODE0));
  digitalWrite(SELECT_PIN, LOW);
  SPI.transfer(bytes, count);
  digitalWrite(SELECT_PIN, HIGH);
  SPI.endTransaction();
}

nearfab_port openPort() {
  static nearfab_spi spi;
  digitalWrite(SELECT_PIN, HIGH);
  pinMode(SELECT_PIN, OUTPUT);
  SPI.begin();
  spi.transfer = exchangeBytes;
  spi.milliseconds = milliseconds;
  return nearfab_spi_port(&spi, TIMEOUT_MS);
}

#else
// This takes a second serial port, and a design that was built with a device.baud that it reaches.
void writeByte(void *, uint8_t value) { Serial1.write(value); }

int readByte(void *) { return Serial1.read(); }

nearfab_port openPort() {
  Serial1.begin(NEARFAB_BAUD);
  uint32_t wireMs = 20000.0 * sizeof NEARFAB_EXAMPLE_IMAGE / NEARFAB_BAUD;
  return {nullptr, writeByte, readByte, milliseconds, TIMEOUT_MS + wireMs};
}
#endif

nearfab device;
int64_t logits[NEARFAB_CLASSES];

bool succeeded(nearfab_status status) {
  if (status == NEARFAB_OK) return true;
  Serial.print(F("The board failed, with nearfab_status "));
  Serial.println((int)status);
  delay(1000);
  return false;
}

void printAnswer(uint32_t label, bool sure) {
  Serial.println(sure ? NEARFAB_CLASS_NAMES[label] : "not sure");
}

void setup() {
  Serial.begin(115200);
  nearfab_port port = openPort();
  while (!succeeded(nearfab_open(&device, &NEARFAB_DESIGN, port)) ||
         !succeeded(nearfab_classify(&device, NEARFAB_EXAMPLE_IMAGE, logits))) {
  }
  bool exact = memcmp(logits, NEARFAB_EXAMPLE_LOGITS, sizeof logits) == 0;
  Serial.println(exact ? F("The test image got the right logits.") : F("WRONG logits."));
}

#if NEARFAB_CAMERA
void loop() {
  static int lastCount = -1;
  nearfab_camera camera;
  if (!succeeded(nearfab_poll_camera(&device, &camera))) return;
  if (camera.sensor == NEARFAB_SENSOR_MISSING) {
    Serial.println(F("The camera does not answer."));
    delay(1000);
  } else if (lastCount >= 0 && camera.count != lastCount) {
    printAnswer(camera.label, camera.sure);
  }
  lastCount = camera.count;
  delay(5);
}

#else
void loop() {
  const uint8_t *image = NEARFAB_EXAMPLE_IMAGE;  // Raw pixels: rows, then columns, then channels.
  if (!succeeded(nearfab_classify(&device, image, logits))) return;
  nearfab_answer answer = nearfab_judge(&device, &NEARFAB_RULE, image, logits);
  printAnswer(answer.label, answer.sure);
  delay(1000);
}
#endif
