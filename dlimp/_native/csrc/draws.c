#include "draws.h"

#include <math.h>
#include <string.h>

float scaled(float value, float factor, float offset) {
  volatile float product = value * factor;
  return product + offset;
}

/* Philox4x32 with ten rounds, in place. */
static void philox(uint32_t block[4], uint32_t key0, uint32_t key1) {
  for (int round = 0; round < 10; round++, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    uint64_t first = 0xD2511F53ull * block[0], second = 0xCD9E8D57ull * block[2];
    uint32_t next[4] = {second >> 32 ^ block[1] ^ key0, second, first >> 32 ^ block[3] ^ key1, first};
    memcpy(block, next, sizeof next);
  }
}

/* A stateless op hashes its seed into a key and the upper half of a counter. */
static void draw_bits(Seed seed, uint32_t bits[4]) {
  uint64_t a = seed.words[0], b = seed.words[1];
  uint32_t hash[4] = {a, a >> 32, b, b >> 32};
  philox(hash, 0x3EC8F720, 0x02461E29);
  memcpy(bits, (uint32_t[]){0, 0, hash[2], hash[3]}, sizeof hash);
  philox(bits, hash[0], hash[1]);
}

Seed salted(Seed seed, const int32_t salt[2]) {
  return (Seed){{seed.words[0] ^ salt[0], seed.words[1] ^ salt[1]}};
}

Seed scrambled(Seed seed) {
  uint32_t bits[4];
  draw_bits(seed, bits);
  return (Seed){{bits[0] % INT32_MAX, bits[1] % INT32_MAX}};
}

void draw_uniform(Seed seed, float numbers[4]) {
  uint32_t bits[4];
  draw_bits(seed, bits);
  for (int i = 0; i < 4; i++) numbers[i] = (float)(bits[i] & 0x7FFFFF) * 0x1p-23f;
}

void crop_at(const float quantiles[4], const float ranges[4], float box[4]) {
  float area = scaled(quantiles[0], ranges[0], ranges[1]);
  float log_aspect = scaled(quantiles[1], ranges[2], ranges[3]);
  for (int axis = 0; axis < 2; axis++) {
    float side = fminf(sqrtf(area * expf(axis ? log_aspect : -log_aspect)), 1);
    box[axis] = scaled(quantiles[2 + axis], 1 - side, 0);
    box[2 + axis] = fminf(box[axis] + side, 1);
  }
}

void fit_box(Fit fit, const int64_t source[2], const int64_t size[2], const float *inner,
             float box[4]) {
  double ratios[2] = {(double)source[0] / size[0], (double)source[1] / size[1]};
  for (int axis = 0; axis < 2; axis++) {
    double share = fit == CROP ? fmin(ratios[0], ratios[1]) / ratios[axis] : 1;
    float start = (1 - share) / 2, end = (1 + share) / 2;
    if (fit == PAD) {
      double picture = fmax(floor(source[axis] / fmax(ratios[0], ratios[1])), 1);
      double before = floor((size[axis] - picture) / 2);
      start = -before / picture, end = (size[axis] - before) / picture;
    }
    box[axis] = inner ? scaled(inner[axis], end - start, start) : start;
    box[2 + axis] = inner ? scaled(inner[2 + axis], end - start, start) : end;
  }
}
