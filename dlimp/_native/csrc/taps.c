#include "taps.h"

#include <math.h>
#include <stdlib.h>

static int64_t clamp(int64_t value, int64_t low, int64_t high) {
  return value < low ? low : value > high ? high : value;
}

static bool allocate(Taps *taps, int64_t count, int64_t inputs, int64_t outputs) {
  taps->count = clamp(count, 1, inputs);
  taps->first = malloc(outputs * sizeof *taps->first);
  taps->weights = calloc(outputs * taps->count, sizeof *taps->weights);
  return taps->first && taps->weights;
}

static bool copy_taps(Taps *taps, int64_t length, float gain) {
  if (!allocate(taps, 1, length, length)) return false;
  for (int64_t i = 0; i < length; i++) {
    taps->first[i] = (int32_t)i;
    taps->weights[i] = gain;
  }
  return true;
}

/* As tf.image.crop_and_resize: the box's edges fall on the centres of the outermost pixels. */
static bool bilinear_taps(Taps *taps, int64_t inputs, int64_t outputs, double start, double end,
                          float gain) {
  if (!allocate(taps, 2, inputs, outputs)) return false;
  for (int64_t i = 0; i < outputs; i++) {
    double along = outputs > 1 ? (double)i / (double)(outputs - 1) : 0.5;
    double position = (start + along * (end - start)) * (double)(inputs - 1);
    int64_t first = clamp((int64_t)position, 0, inputs - taps->count);
    float second_share = (float)(position - (double)first);
    taps->first[i] = (int32_t)first;
    taps->weights[i * taps->count] = (1 - second_share) * gain;
    if (taps->count == 2) taps->weights[i * 2 + 1] = second_share * gain;
  }
  return true;
}

/* As tf.image.resize with antialiasing: the kernel widens when the image shrinks, and is
 * renormalised where it overhangs the border. */
static bool lanczos3_taps(Taps *taps, int64_t inputs, int64_t outputs, double start, double end,
                          float gain) {
  double stride = (end - start) * (double)inputs / (double)outputs;
  double stretch = fmax(stride, 1), reach = 3 * stretch;
  if (!allocate(taps, (int64_t)ceil(2 * reach), inputs, outputs)) return false;

  /* With a = pi x / 3 the kernel is sin(3a) sin(a) / (3 a^2). Taps are evenly spaced, so rotating
   * (sin a, cos a) from one to the next spares nearly all the calls to sin. */
  double turn = M_PI / reach, turn_sin = sin(turn), turn_cos = cos(turn);
  for (int64_t i = 0; i < outputs; i++) {
    double centre = start * (double)inputs + ((double)i + 0.5) * stride - 0.5;
    int64_t first = clamp((int64_t)floor(centre - reach) + 1, 0, inputs - taps->count);
    double angle = ((double)first - centre) * turn, s = sin(angle), c = cos(angle), total = 0;
    float *weights = taps->weights + i * taps->count;
    for (int64_t k = 0; k < taps->count; k++, angle += turn) {
      double weight = fabs(angle) >= M_PI  ? 0
                      : fabs(angle) < 1e-5 ? 1
                                           : (3 - 4 * s * s) * s * s / (3 * angle * angle);
      weights[k] = (float)weight;
      total += weight;
      double next_sin = s * turn_cos + c * turn_sin;
      c = c * turn_cos - s * turn_sin;
      s = next_sin;
    }
    float scale = (float)(gain / total);
    for (int64_t k = 0; k < taps->count; k++) weights[k] *= scale;
    taps->first[i] = (int32_t)first;
  }
  return true;
}

bool make_taps(Taps *taps, Sampler sampler, int64_t inputs, int64_t outputs, float start,
               float end, float gain) {
  if (sampler == SAMPLER_NONE || (inputs == outputs && start == 0 && end == 1))
    return copy_taps(taps, inputs, gain);
  if (sampler == SAMPLER_BILINEAR) return bilinear_taps(taps, inputs, outputs, start, end, gain);
  return lanczos3_taps(taps, inputs, outputs, start, end, gain);
}

void free_taps(Taps *taps) {
  free(taps->first);
  free(taps->weights);
}
