/* Checks a job and picks the instruction set that runs it. */
#include "render.h"

#include <math.h>
#include <stddef.h>

static bool has_usable_size(const Image *image) {
  double values = (double)image->height * (double)image->width * (double)image->channels;
  return image->height >= 1 && image->width >= 1 && image->channels >= 1 &&
         image->height <= 1 << 16 && image->width <= 1 << 16 && values <= 1 << 30;
}

const char *job_fault(const Job *job) {
  const Image *source = &job->source, *target = &job->target;
  if (!has_usable_size(source) || !has_usable_size(target))
    return "image sides must be from 1 to 65536, with 1 to 2^30 values in an image";
  if (source->channels != target->channels) return "the channel count cannot change";
  if (job->sampler < 0 || job->sampler >= SAMPLER_COUNT) return "unknown sampler";
  if (job->sampler == SAMPLER_NONE &&
      (source->height != target->height || source->width != target->width))
    return "the size cannot change without a sampler";

  const float *box = job->box;
  bool is_filter = job->sampler == SAMPLER_LANCZOS3 || job->sampler == SAMPLER_TRIANGLE;
  for (int i = 0; i < 4; i++) {
    if (is_filter && !(fabsf(box[i]) <= 1 << 16)) return "box edges must lie near the image";
    if (!is_filter && !(box[i] >= 0 && box[i] <= 1)) return "box edges must lie in [0, 1]";
  }
  if (is_filter && (box[2] <= box[0] || box[3] <= box[1]))
    return "the box must have a positive area";

  int64_t colours = colour_channels(source->channels);
  for (int64_t i = 0; i < job->adjustment_count; i++) {
    int32_t adjustment = job->adjustments[i];
    if (adjustment < 0 || adjustment >= ADJUSTMENT_COUNT) return "unknown colour adjustment";
    if (!isfinite(job->amounts[i])) return "colour amounts must be finite";
    if ((adjustment == SATURATION || adjustment == HUE) && colours > 3)
      return "saturation and hue need an image of 1 to 4 channels";
  }
  return NULL;
}

bool render(const Job *job) {
#ifdef __x86_64__
  /* The values left over after a row's last vector are summed with another rounding. */
  bool is_whole = job->source.width * job->source.channels % 16 == 0;
  if (is_whole && __builtin_cpu_supports("avx512bw")) return render_avx512(job);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return render_avx2(job);
#elif defined(__AARCH64EL__)
  return render_neon(job);
#endif
  return render_portable(job);
}
