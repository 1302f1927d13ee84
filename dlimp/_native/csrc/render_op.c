/* Registers the renderer as the TensorFlow op DlimpRender. Saved graphs hold its signature, so
 * a change to that needs a new name. */
#include "render.h"
#include "tensorflow_api.h"

#define OP_NAME "DlimpRender"

enum { IMAGES, SIZE, SAMPLER, BOXES, ADJUSTMENTS, AMOUNTS, INPUT_COUNT };
enum { MAX_RANK = 16 };

static const char *const INPUT_SPECS[INPUT_COUNT + 1] = {
    [IMAGES] = "images: T",               /* [..., height, width, channels] */
    [SIZE] = "size: int32",               /* [2], or empty to keep the size */
    [SAMPLER] = "sampler: int32",         /* [] */
    [BOXES] = "boxes: float",             /* 4 edges, for all images or for each */
    [ADJUSTMENTS] = "adjustments: int32", /* [steps] */
    [AMOUNTS] = "amounts: float",         /* [steps] */
};

/* Describes the first image in `job`, and the output in `shape`. Returns NULL or the fault. */
static const char *read_inputs(TF_Tensor *const *inputs, bool float_output, Job *job,
                               int64_t *shape, int64_t *image_count) {
  int rank = TF_NumDims(inputs[IMAGES]);
  if (rank < 3 || rank > MAX_RANK) return "images must have shape [..., height, width, channels]";
  int64_t size_count = TF_TensorElementCount(inputs[SIZE]);
  if (size_count != 0 && size_count != 2) return "size must be (height, width)";
  if (TF_TensorElementCount(inputs[SAMPLER]) != 1) return "sampler must be a scalar";
  job->adjustment_count = TF_TensorElementCount(inputs[ADJUSTMENTS]);
  if (job->adjustment_count != TF_TensorElementCount(inputs[AMOUNTS]))
    return "each adjustment needs one amount";

  for (int i = 0; i < rank; i++) shape[i] = TF_Dim(inputs[IMAGES], i);
  int64_t *sides = shape + rank - 3;
  job->source = (Image){TF_TensorData(inputs[IMAGES]), sides[0], sides[1], sides[2],
                        TF_TensorType(inputs[IMAGES]) == TF_FLOAT};
  for (int i = 0; i < size_count; i++) sides[i] = ((int32_t *)TF_TensorData(inputs[SIZE]))[i];
  job->target = (Image){NULL, sides[0], sides[1], sides[2], float_output};
  job->sampler = *(int32_t *)TF_TensorData(inputs[SAMPLER]);
  job->adjustments = TF_TensorData(inputs[ADJUSTMENTS]);
  job->amounts = TF_TensorData(inputs[AMOUNTS]);
  job->box = WHOLE_IMAGE;
  const char *fault = job_fault(job);
  if (fault) return fault;

  const Image *source = &job->source;
  *image_count =
      TF_TensorElementCount(inputs[IMAGES]) / (source->height * source->width * source->channels);
  if ((double)*image_count * (double)byte_size(&job->target) > 0x1p40)
    return "the output would exceed 1 TiB";
  int64_t edges = TF_TensorElementCount(inputs[BOXES]);
  return edges == 4 || edges == 4 * *image_count ? NULL : "give one box, or one for each image";
}

static void render_all(TF_OpKernelContext *context, TF_Tensor *const *inputs, TF_Status *status) {
  Job job;
  int64_t shape[MAX_RANK], image_count;
  int output_type = TF_ExpectedOutputDataType(context, 0);
  const char *fault = read_inputs(inputs, output_type == TF_FLOAT, &job, shape, &image_count);
  if (fault) {
    TF_SetStatus(status, TF_INVALID_ARGUMENT, fault);
    return;
  }
  job.box = TF_TensorData(inputs[BOXES]);
  if (TF_TensorElementCount(inputs[BOXES]) == 4 && changes_nothing(&job)) {
    TF_SetOutput(context, 0, inputs[IMAGES], status);
    return;
  }
  TF_Tensor *output = TF_AllocateOutput(context, 0, output_type, shape, TF_NumDims(inputs[IMAGES]),
                                        image_count * byte_size(&job.target), status);
  if (!output) return;

  job.target.pixels = TF_TensorData(output);
  bool box_each = TF_TensorElementCount(inputs[BOXES]) > 4;
  for (int64_t i = 0; i < image_count && TF_GetCode(status) == TF_OK; i++) {
    if ((fault = job_fault(&job)))
      TF_SetStatus(status, TF_INVALID_ARGUMENT, fault);
    else if (!render(&job))
      TF_SetStatus(status, TF_RESOURCE_EXHAUSTED, "out of memory while rendering an image");
    job.source.pixels = (char *)job.source.pixels + byte_size(&job.source);
    job.target.pixels = (char *)job.target.pixels + byte_size(&job.target);
    if (box_each) job.box += 4;
  }
  TF_DeleteTensor(output);
}

static void compute(void *state, TF_OpKernelContext *context) {
  (void)state;
  with_inputs(context, INPUT_COUNT, render_all);
}

__attribute__((constructor)) static void register_render(void) {
  static const char *const attributes[] = {"T: {uint8, float}", "out_type: {uint8, float}", NULL};
  if (find_tensorflow()) register_op(OP_NAME, attributes, INPUT_SPECS, "rendered: out_type", compute);
}
