/* The random numbers and boxes of an augmentation, bit for bit as TensorFlow's ops give them in
 * _tf/seeds.py, _tf/images/augment_ops.py and _numeric/boxes.py. */
#ifndef DLIMP_DRAWS_H
#define DLIMP_DRAWS_H

#include <stdint.h>

typedef struct {
  int64_t words[2];
} Seed;

/* The values of this enum are the places in FITS, in boxes.py. */
typedef enum { STRETCH, PAD, CROP, FIT_COUNT } Fit;

Seed salted(Seed seed, const int32_t salt[2]);
Seed scrambled(Seed seed);
void draw_uniform(Seed seed, float numbers[4]);

/* value * factor + offset, rounded twice as in TensorFlow, and never as one fused instruction. */
float scaled(float value, float factor, float offset);

/* `ranges` are the width and the low end of the area's range, and then of the aspect's logarithm. */
void crop_at(const float quantiles[4], const float ranges[4], float box[4]);
/* Makes a box of the fitted image one of its source. Sides are the height and the width. */
void fit_box(Fit fit, const int64_t source[2], const int64_t size[2], const float *inner,
             float box[4]);

#endif
