/* Resamples one image and adjusts its colours. Nothing here knows of TensorFlow. */
#ifndef DLIMP_RENDER_H
#define DLIMP_RENDER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The values of both enums are repeated in plan.py. */
typedef enum {
  SAMPLER_NONE,
  SAMPLER_BILINEAR,
  SAMPLER_LANCZOS3,
  SAMPLER_TRIANGLE,
  SAMPLER_COUNT
} Sampler;
typedef enum { BRIGHTNESS, CONTRAST, SATURATION, HUE, ADJUSTMENT_COUNT } Adjustment;

/* Height x width x channels, as uint8 on [0, 255] or float on [0, 1]. */
typedef struct {
  void *pixels;
  int64_t height, width, channels;
  bool is_float;
} Image;

typedef struct {
  Image source, target;
  int32_t sampler;
  /* Top, left, bottom, right, on [0, 1]. A reversed pair flips a bilinear sample. The filters
   * also take a box that reaches beyond the image, which is black there. */
  const float *box;
  int64_t adjustment_count;
  const int32_t *adjustments;
  const float *amounts;
} Job;

/* Grey + alpha and RGBA end in a channel that adjustments leave alone. */
static inline int64_t colour_channels(int64_t channels) {
  return channels == 2 || channels == 4 ? channels - 1 : channels;
}

static const float WHOLE_IMAGE[4] = {0, 0, 1, 1};

static inline size_t byte_size(const Image *image) {
  return image->height * image->width * image->channels * (image->is_float ? sizeof(float) : 1);
}

static inline bool changes_nothing(const Job *job) {
  const Image *source = &job->source, *target = &job->target;
  const float *box = job->box;
  return !source->is_float && !target->is_float && !job->adjustment_count &&
         source->height == target->height && source->width == target->width && box[0] == 0 &&
         box[1] == 0 && box[2] == 1 && box[3] == 1;
}

/* NULL if the job is safe to render, else what is wrong with it. Reads no pixel. */
const char *job_fault(const Job *job);

/* These take a job without fault, and return false when memory runs out. */
bool render(const Job *job);
bool render_portable(const Job *job);
#ifdef __x86_64__
bool render_avx2(const Job *job);
bool render_avx512(const Job *job);
#elif defined(__AARCH64EL__)
bool render_neon(const Job *job);
#endif

#endif
