/* Registers the op DlimpUnpack, from one raw image to its pixels. TensorFlow's own decoder, which is
 * its fallback, moves them a byte at a time. */
#include "raw.h"
#include "tensorflow_api.h"

#define OP_NAME "DlimpUnpack"

static void unpack(TF_OpKernelContext *context, TF_Tensor *const *inputs, TF_Status *status) {
  const TF_TString *string = TF_TensorData(inputs[0]);
  const uint8_t *bytes = NULL;
  int64_t shape[3] = {0, 0, 3};
  if (TF_TensorElementCount(inputs[0]) == 1) bytes = (const uint8_t *)TF_StringGetDataPointer(string);
  if (!bytes || !parse_raw(bytes, TF_StringGetSize(string), &shape[0], &shape[1])) {
    TF_SetStatus(status, TF_INVALID_ARGUMENT, "a raw image is damaged or cut short");
    return;
  }
  int64_t height = shape[0], width = shape[1];
  TF_Tensor *output = TF_AllocateOutput(context, 0, TF_UINT8, shape, 3, 3 * height * width, status);
  if (!output) return;
  turn_rows(bytes + RAW_HEADER_SIZE, raw_stride(width), TF_TensorData(output), 3 * width, height,
            width);
  TF_DeleteTensor(output);
}

static void compute(void *state, TF_OpKernelContext *context) {
  (void)state;
  with_inputs(context, 1, unpack);
}

__attribute__((constructor)) static void register_unpack(void) {
  static const char *const attributes[] = {NULL};
  static const char *const inputs[] = {"contents: string", NULL};
  if (find_tensorflow() && find_strings())
    register_op(OP_NAME, attributes, inputs, "image: uint8", compute);
}
