/* Colour adjustments on one strip (see strips.h). Saturation and hue keep a pixel within its own
 * range, and so need clipping only if it came from outside [0, 1]. */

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
    for (int c = 0; c < 3; c++) pixel[c] = max(high - (high - pixel[c]) * gain, splat(0));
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
    pixel[0] = min(max(absolute(hue - two - range) + (low - range), low), high);
    pixel[1] = min(max(low + two - absolute(hue - two), low), high);
    pixel[2] = min(max(low + two - absolute(hue - four), low), high);
  }
}

/* `means` holds each channel's mean over the whole image. Only contrast reads it. */
KERNEL static void adjust(Vec *strip, int64_t width, int64_t channels, Adjustment adjustment,
                          float amount, const double *means, bool is_unclipped) {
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
    for (int c = 0; is_unclipped && c < 3; c++) adjust_channel(strip + c, width, channels, 1, 0);
  }
}

/* Adds the first `rows` lanes of the strip to each channel's sum. */
KERNEL static void add_to_sums(const Vec *strip, int64_t width, int64_t channels, int rows,
                               double *sums) {
  for (int64_t c = 0; c < channels; c++) {
    /* Independent sums hide the latency of the additions. */
    Vec parts[4] = {0};
    int64_t x = 0;
    for (; x + 4 <= width; x += 4)
      for (int j = 0; j < 4; j++) parts[j] += strip[(x + j) * channels + c];
    for (; x < width; x++) parts[0] += strip[x * channels + c];
    Vec sum = parts[0] + parts[1] + parts[2] + parts[3];
    for (int lane = 0; lane < rows; lane++) sums[c] += sum[lane];
  }
}
