/* The renderer, compiled once per instruction set. The including file defines Vec and its
 * primitives, LANES, KERNEL, INLINE and the entry point's name, RENDER.
 *
 * The image is worked on in strips of LANES rows, transposed: strip[x * channels + c] holds one
 * channel of one column, a row per lane. Horizontal filtering and colour arithmetic are then both
 * plain vector operations, with no gathers and for any channel count. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "taps.h"

INLINE int64_t vectors_for(int64_t values) { return (values + LANES - 1) / LANES; }

#include "colour.h"
#include "resample.h"

static int64_t next_contrast(const Job *job, int64_t from) {
  while (from < job->adjustment_count && job->adjustments[from] != CONTRAST) from++;
  return from;
}

/* Contrast needs the mean of the whole image, so each one starts a new pass over the strips.
 * Within a pass a strip goes through every step while it is in cache. */
KERNEL static void run_passes(const Job *job, const Taps *down, const Taps *across, Vec *scratch,
                              Vec *strips, int64_t strip_stride, double *means) {
  int64_t height = job->target.height, width = job->target.width, channels = job->target.channels;
  double *sums = means + channels;
  int64_t begin = 0, end = next_contrast(job, 0);
  for (bool first = true;; first = false) {
    bool last = end == job->adjustment_count;
    for (int64_t top = 0; top < height; top += LANES) {
      Vec *strip = strips + top / LANES * strip_stride;
      int rows = height - top < LANES ? (int)(height - top) : LANES;
      if (first) resample_strip(job, down, across, top, scratch, strip);
      for (int64_t i = begin; i < end; i++)
        adjust(strip, width, channels, job->adjustments[i], job->amounts[i], means,
               i == 0 && job->sampler == SAMPLER_NONE);
      if (last)
        store_strip(strip, &job->target, top, rows);
      else
        add_to_sums(strip, width, channels, rows, sums);
    }
    if (last) return;
    for (int64_t c = 0; c < channels; c++) {
      means[c] = sums[c] / (double)(height * width);
      sums[c] = 0;
    }
    begin = end;
    end = next_contrast(job, end + 1);
  }
}

KERNEL bool RENDER(const Job *job) {
  const Image *source = &job->source, *target = &job->target;
  int64_t scratch_size = 2 * LANES * vectors_for(source->width * source->channels);
  int64_t strip_size = target->width * target->channels;
  /* A single pass can reuse one strip. */
  int64_t strip_stride = next_contrast(job, 0) < job->adjustment_count ? strip_size : 0;
  int64_t strips_size = strip_size + strip_stride * (vectors_for(target->height) - 1);

  /* One spare vector leaves room to align the rest. */
  char *memory = malloc((scratch_size + strips_size + 1) * sizeof(Vec));
  double *means = calloc(2 * target->channels, sizeof *means);
  Taps down = {0}, across = {0};
  const float *box = job->box;
  float gain = source->is_float ? 1 : 1.0f / 255;
  bool ready =
      memory && means &&
      make_taps(&down, job->sampler, source->height, target->height, box[0], box[2], gain) &&
      make_taps(&across, job->sampler, source->width, target->width, box[1], box[3], 1);
  if (ready) {
    Vec *scratch = (Vec *)(memory + -(uintptr_t)memory % sizeof(Vec));
    run_passes(job, &down, &across, scratch, scratch + scratch_size, strip_stride, means);
  }
  free_taps(&across);
  free_taps(&down);
  free(means);
  free(memory);
  return ready;
}
