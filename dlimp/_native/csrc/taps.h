/* The banded weights that resample one axis. */
#ifndef DLIMP_TAPS_H
#define DLIMP_TAPS_H

#include "render.h"

/* Output i is the sum over k < count of weights[i * count + k] * input[first[i] + k]. */
typedef struct {
  int64_t count;
  int32_t *first;
  float *weights;
} Taps;

/* Maps [start, end] of `inputs` pixels to `outputs` pixels, and multiplies values by `gain`.
 * Call free_taps whether or not this succeeds. */
bool make_taps(Taps *taps, Sampler sampler, int64_t inputs, int64_t outputs, float start,
               float end, float gain);
void free_taps(Taps *taps);

#endif
