/* Renders seeded random jobs into exactly sized buffers, on every instruction set that this
 * processor has, and compares the results. scripts/check_kernels.sh runs it under sanitizers.
 *
 * Usage: sweep JOBS [write | read]. With "write" the results go to standard output. With "read" they
 * are compared with those on standard input, which may come from another kind of processor. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "render.h"

static int below(int limit) { return rand() % limit; }
static float unit(void) { return (float)rand() / (float)RAND_MAX; }
static int64_t side(void) { return below(20) ? 1 + below(40) : below(300); }
static int64_t values(const Image *image) { return image->height * image->width * image->channels; }
static size_t size_of(const Image *image) { return values(image) * (image->is_float ? 4 : 1); }
static void *allocate(const Image *image) { return malloc(size_of(image)); }

static float edge(void) {
  static const float awkward[] = {0, 1, 1e-30f, 0.99999994f, -0.1f, 1.1f, -3, 65536, 1e30f, NAN};
  return below(4) ? unit() : awkward[below(10)];
}

static float level(const Image *image, int64_t i) {
  return image->is_float ? 255 * ((float *)image->pixels)[i] : ((uint8_t *)image->pixels)[i];
}

int main(int argc, char **argv) {
  int jobs = argc > 1 ? atoi(argv[1]) : 1000, rendered = 0;
  bool writes = argc > 2 && !strcmp(argv[2], "write"), reads = argc > 2 && !writes;
  double compared = 0, unequal = 0;
  srand(0);
  for (int n = 0; n < jobs; n++) {
    float box[4] = {0, 0, 1, 1}, amounts[5];
    int32_t adjustments[5];
    Job job = {{NULL, side(), side(), 1 + below(5), below(2)}, {0}, below(SAMPLER_COUNT), box,
               below(6), adjustments, amounts};
    job.target = job.source;
    job.target.is_float = below(2);
    if (job.sampler != SAMPLER_NONE) {
      job.target.height = side();
      job.target.width = side();
    }
    for (int i = 0; i < 4; i++)
      if (below(2)) box[i] = edge();
    for (int i = 0; i < 5; i++) {
      adjustments[i] = below(50) ? below(ADJUSTMENT_COUNT) : ADJUSTMENT_COUNT;
      amounts[i] = adjustments[i] == BRIGHTNESS || adjustments[i] == HUE ? unit() - 0.5f : 2 * unit();
    }
    if (job_fault(&job)) continue;

    job.source.pixels = allocate(&job.source);
    for (int64_t i = 0; i < values(&job.source); i++) {
      if (job.source.is_float)
        ((float *)job.source.pixels)[i] = unit();
      else
        ((uint8_t *)job.source.pixels)[i] = (uint8_t)below(256);
    }
    Job other = job;
    job.target.pixels = allocate(&job.target);
    other.target.pixels = allocate(&job.target);
    size_t size = size_of(&job.target);
    if (!render(&job) || (writes && !fwrite(job.target.pixels, size, 1, stdout))) return 2;
#ifdef __x86_64__
    /* Hosts of both kinds may share a run, so these must agree exactly. */
    if (__builtin_cpu_supports("avx512bw") &&
        (!render_avx2(&other) || memcmp(job.target.pixels, other.target.pixels, size))) {
      fprintf(stderr, "job %d differs between AVX-512 and AVX2\n", n);
      return 1;
    }
#endif
    if (reads ? !fread(other.target.pixels, size, 1, stdin) : !render_portable(&other)) return 2;
    for (int64_t i = 0; i < values(&job.target); i++, compared++) {
      float difference = fabsf(level(&job.target, i) - level(&other.target, i));
      if (!(difference <= 1)) {
        fprintf(stderr, "job %d differs at value %ld\n", n, (long)i);
        return 1;
      }
      unequal += difference > 0.01f;
    }
    free(job.source.pixels);
    free(job.target.pixels);
    free(other.target.pixels);
    rendered++;
  }
  fprintf(stderr, "%d jobs rendered within a level of %s, %.4f%% of values unequal, %d refused\n",
          rendered, reads ? "the input" : "portable C", 100 * unequal / compared, jobs - rendered);
  /* Only ties may be rounded apart. A wrong rounding stays within a level too, but is common. */
  return unequal > 0.002 * compared;
}
