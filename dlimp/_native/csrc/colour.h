/* Colour adjustments on one strip (see strips.h). Each clips its result to [0, 1]. */

INLINE Vec clip(Vec value) { return min(max(value, splat(0)), splat(1)); }

/* Brightness and contrast are both value * gain + offset. */
INLINE void adjust_channel(Vec *channel, int64_t width, int64_t channels, float gain,
                           float offset) {
  for (int64_t x = 0; x < width; x++)
    channel[x * channels] = clip(channel[x * channels] * gain + offset);
}

/* Scaling HSV saturation moves every channel along its line through the brightest one, at most
 * until the darkest reaches zero. */
INLINE void adjust_saturation(Vec *strip, int64_t width, int64_t channels, float factor) {
  for (Vec *pixel = strip; pixel < strip + width * channels; pixel += channels) {
    Vec high = max(pixel[0], max(pixel[1], pixel[2]));
    Vec range = high - min(pixel[0], min(pixel[1], pixel[2]));
    Vec gain = min(splat(factor), high / max(range, splat(1e-20f)));
    for (int c = 0; c < 3; c++) pixel[c] = clip(high - (high - pixel[c]) * gain);
  }
}

/* Hue is held in sixths of a turn times the pixel's range, which needs no division. */
INLINE void adjust_hue(Vec *strip, int64_t width, int64_t channels, float turns) {
  float sixths = 6 * (turns - rintf(turns));
  Vec zero = splat(0);
  for (Vec *pixel = strip; pixel < strip + width * channels; pixel += channels) {
    Vec r = pixel[0], g = pixel[1], b = pixel[2];
    Vec high = max(r, max(g, b)), low = min(r, min(g, b)), range = high - low;
    Vec two = range + range, four = two + two, six = four + two;
    Vec hue = if_less(r, high, if_less(g, high, four + r - g, two + b - r), g - b);
    hue += range * sixths;
    hue = if_less(hue, zero, hue + six, if_less(hue, six, hue, hue - six));
    pixel[0] = clip(low + min(max(absolute(hue - two - range) - range, zero), range));
    pixel[1] = clip(low + min(max(two - absolute(hue - two), zero), range));
    pixel[2] = clip(low + min(max(two - absolute(hue - four), zero), range));
  }
}

/* `means` holds each channel's mean over the whole image. Only contrast reads it. */
KERNEL static void adjust(Vec *strip, int64_t width, int64_t channels, Adjustment adjustment,
                          float amount, const double *means) {
  int64_t colours = colour_channels(channels);
  if (adjustment == BRIGHTNESS || adjustment == CONTRAST) {
    for (int64_t c = 0; c < colours; c++) {
      if (adjustment == BRIGHTNESS)
        adjust_channel(strip + c, width, channels, 1, amount);
      else
        adjust_channel(strip + c, width, channels, amount, (float)means[c] * (1 - amount));
    }
  } else if (colours == 3) {
    if (adjustment == SATURATION)
      adjust_saturation(strip, width, channels, amount);
    else
      adjust_hue(strip, width, channels, amount);
  }
}

/* Adds the first `rows` lanes of the strip to each channel's sum. */
KERNEL static void add_to_sums(const Vec *strip, int64_t width, int64_t channels, int rows,
                               double *sums) {
  for (int64_t c = 0; c < channels; c++) {
    Vec sum = splat(0);
    for (int64_t x = 0; x < width; x++) sum += strip[x * channels + c];
    for (int lane = 0; lane < rows; lane++) sums[c] += sum[lane];
  }
}
