/* The kernels for _media/kernels.py, whose processes have no TensorFlow. */
#include "raw.h"
#include "render.h"

#define EXPORT __attribute__((visibility("default")))

EXPORT bool resize_pixels(uint8_t *source, int64_t height, int64_t width, int64_t channels,
                          uint8_t *target, int64_t new_height, int64_t new_width,
                          int64_t sampler, const float *box) {
  Job job = {.source = {source, height, width, channels, false},
             .target = {target, new_height, new_width, channels, false},
             .sampler = (int32_t)sampler,
             .box = box};
  return !job_fault(&job) && render(&job);
}

EXPORT void pack_pixels(const uint8_t *source, int64_t height, int64_t width, uint8_t *rows) {
  turn_rows(source, 3 * width, rows, raw_stride(width), height, width);
}
