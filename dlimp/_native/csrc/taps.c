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

/* The kernel at x, given a = pi x / 3, is sin(3a) sin(a) / (3 a^2). A series for sin(a) / a needs
 * no call and no branch, so a loop over it is vectorised. */
static inline float lanczos3(float angle) {
  float square = angle * angle, sinc = 1;
  for (int n = 18; n > 0; n -= 2) sinc = 1 - sinc * (square * (1.0f / (float)(n * (n + 1))));
  float sinc_squared = sinc * sinc;
  return sinc_squared * (1 - 4.0f / 3 * square * sinc_squared);
}

/* As tf.image.resize with antialiasing: the kernel widens when the image shrinks, and is
 * renormalised where it overhangs the border. An output whose centre lies outside has no weight. */
static bool filter_taps(Taps *taps, Sampler sampler, int64_t inputs, int64_t outputs, double start,
                        double end, float gain) {
  double stride = (end - start) * (double)inputs / (double)outputs;
  double reach = (sampler == SAMPLER_LANCZOS3 ? 3 : 1) * fmax(stride, 1);
  if (!allocate(taps, (int64_t)ceil(2 * reach), inputs, outputs)) return false;

  int64_t count = taps->count;
  float *weights = taps->weights;
  /* Distances come first, as angles that are pi at the kernel's reach. */
  for (int64_t i = 0; i < outputs; i++) {
    double centre = start * (double)inputs + ((double)i + 0.5) * stride - 0.5;
    int64_t first = clamp((int64_t)floor(centre - reach) + 1, 0, inputs - count);
    double turn = M_PI / reach, angle = ((double)first - centre) * turn;
    for (int64_t k = 0; k < count; k++, angle += turn)
      weights[i * count + k] = (float)(fabs(angle) < M_PI ? angle : M_PI);
    taps->first[i] = (int32_t)first;
  }
  if (sampler == SAMPLER_LANCZOS3)
    for (int64_t i = 0; i < outputs * count; i++) weights[i] = lanczos3(weights[i]);
  else
    for (int64_t i = 0; i < outputs * count; i++) weights[i] = (float)M_PI - fabsf(weights[i]);
  for (int64_t i = 0; i < outputs; i++, weights += count) {
    double along = start + ((double)i + 0.5) * (end - start) / (double)outputs, total = 0;
    for (int64_t k = 0; k < count; k++) total += weights[k];
    float scale = along >= 0 && along <= 1 ? (float)(gain / total) : 0;
    for (int64_t k = 0; k < count; k++) weights[k] *= scale;
  }
  return true;
}

bool make_taps(Taps *taps, Sampler sampler, int64_t inputs, int64_t outputs, float start,
               float end, float gain) {
  if (sampler == SAMPLER_NONE || (inputs == outputs && start == 0 && end == 1))
    return copy_taps(taps, inputs, gain);
  if (sampler == SAMPLER_BILINEAR) return bilinear_taps(taps, inputs, outputs, start, end, gain);
  return filter_taps(taps, sampler, inputs, outputs, start, end, gain);
}

void free_taps(Taps *taps) {
  free(taps->first);
  free(taps->weights);
}
