/* The usual augmentation of one image: at most one crop, and then colours. It draws them itself. */
#ifndef DLIMP_AUGMENT_H
#define DLIMP_AUGMENT_H

#include "draws.h"
#include "render.h"

/* These are repeated in _media/augmentation.py. */
enum { MAX_STEPS = 16, CROP_STEP = -1 };
extern const char OUT_OF_MEMORY[];

typedef struct {
  int32_t height, width; /* 0 keeps the size of pixels */
  int32_t sampler, fit, salt[2];
} Settings;

typedef struct {
  int32_t kind; /* an Adjustment, or CROP_STEP */
  int32_t salt[2];
} Step;

typedef struct {
  const Settings *settings;
  const Step *steps;
  const float (*ranges)[4];
  int64_t step_count;
} Augmentation;

/* `job` has its images and its sampler. Without a seed the crop is central. If `raw` is given, the
 * source's pixels are read from that string. Returns NULL or the fault. */
const char *augment(const Augmentation *how, const Seed *seed, Job job, const uint8_t *raw);

#endif
