#include "augment.h"

#include <stdlib.h>
#include <string.h>

#include "raw.h"

const char OUT_OF_MEMORY[] = "out of memory while rendering an image";

/* What a Job points to. */
typedef struct {
  float box[4], amounts[MAX_STEPS];
  int32_t adjustments[MAX_STEPS];
} Draws;

static void draw(const Augmentation *how, const Seed *given, Draws *draws, Job *job) {
  Seed seed = given ? scrambled(salted(*given, how->settings->salt)) : (Seed){0};
  float crop[4], *inner = NULL;
  job->adjustment_count = 0;
  for (int64_t i = 0; i < how->step_count; i++) {
    float numbers[4] = {0.5f, 0.5f, 0.5f, 0.5f};
    if (given) draw_uniform(salted(seed, how->steps[i].salt), numbers);
    if (how->steps[i].kind == CROP_STEP) {
      crop_at(numbers, how->ranges[i], inner = crop);
    } else {
      draws->adjustments[job->adjustment_count] = how->steps[i].kind;
      draws->amounts[job->adjustment_count++] =
          scaled(numbers[0], how->ranges[i][0], how->ranges[i][1]);
    }
  }
  fit_box(how->settings->fit, (int64_t[]){job->source.height, job->source.width},
          (int64_t[]){job->target.height, job->target.width}, inner, draws->box);
  job->box = draws->box, job->adjustments = draws->adjustments, job->amounts = draws->amounts;
}

const char *augment(const Augmentation *how, const Seed *seed, Job job, const uint8_t *raw) {
  Draws draws;
  draw(how, seed, &draws, &job);
  const char *fault = job_fault(&job);
  if (fault) return fault;
  Image *source = &job.source;
  uint8_t *scratch = NULL;
  if (raw) {
    int64_t row = 3 * source->width;
    source->pixels = job.target.pixels;
    if (!changes_nothing(&job)) source->pixels = scratch = malloc(source->height * row);
    if (!source->pixels) return OUT_OF_MEMORY;
    turn_rows(raw + RAW_HEADER_SIZE, raw_stride(source->width), source->pixels, row, source->height,
              source->width);
    if (!scratch) return NULL;
  } else if (changes_nothing(&job)) {
    if (source->pixels != job.target.pixels)
      memcpy(job.target.pixels, source->pixels, byte_size(source));
    return NULL;
  }
  fault = render(&job) ? NULL : OUT_OF_MEMORY;
  free(scratch);
  return fault;
}
