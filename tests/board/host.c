/* A user of the C driver, for test_deployment.py to call. */
#include <stddef.h>

#include "nearfab_design.h"

static nearfab device;
static nearfab_design design;
const char *const *host_names = NEARFAB_CLASS_NAMES;

int host_open(void (*write)(void *, uint8_t), int (*read)(void *), uint32_t (*clock)(void *),
              uint32_t timeout_ms, int damage_id) {
    design = NEARFAB_DESIGN;
    design.id[7] ^= damage_id;
    return nearfab_open(&device, &design, (nearfab_port){NULL, write, read, clock, timeout_ms});
}

int host_classify(const uint8_t *image, int64_t *logits) {
    return nearfab_classify(&device, image, logits);
}

int host_best(const int64_t *logits) { return nearfab_best(&device, logits); }

int host_judge(const uint8_t *image, const int64_t *logits, double *probability) {
    nearfab_answer answer = nearfab_judge(&device, &NEARFAB_RULE, image, logits);
    *probability = answer.probability;
    return (int)answer.label * 2 + answer.sure;
}

int host_open_spi(void (*transfer)(void *, uint8_t *, uint16_t), uint32_t (*clock)(void *),
                  uint32_t timeout_ms) {
    static nearfab_spi spi;
    spi.transfer = transfer;
    spi.milliseconds = clock;
    return nearfab_open(&device, &NEARFAB_DESIGN, nearfab_spi_port(&spi, timeout_ms));
}
