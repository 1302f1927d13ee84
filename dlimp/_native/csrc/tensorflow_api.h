/* The part of TensorFlow's stable C API that the ops use, and the steps that they share.
 *
 * Declaring it here means that the build needs no TensorFlow, and one binary fits every version.
 * The functions are looked up in the copy that the process has already loaded. Linking to them
 * would need that copy opened with RTLD_GLOBAL, which exposes its protobuf, Abseil and LLVM symbols
 * to every library loaded later, JAX's included. */
#ifndef DLIMP_TENSORFLOW_API_H
#define DLIMP_TENSORFLOW_API_H

#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct TF_Status TF_Status;
typedef struct TF_Tensor TF_Tensor;
typedef struct TF_OpDefinitionBuilder TF_OpDefinitionBuilder;
typedef struct TF_ShapeInferenceContext TF_ShapeInferenceContext;
typedef struct TF_KernelBuilder TF_KernelBuilder;
typedef struct TF_OpKernelConstruction TF_OpKernelConstruction;
typedef struct TF_OpKernelContext TF_OpKernelContext;

typedef struct {
  char opaque[24];
} TF_TString;

enum { TF_OK = 0, TF_INVALID_ARGUMENT = 3, TF_RESOURCE_EXHAUSTED = 8, TF_DATA_LOSS = 15 };
enum { TF_FLOAT = 1, TF_UINT8 = 4, TF_STRING = 7 };

#define TF_FUNCTIONS(X)                                                                          \
  X(TF_Status *, NewStatus, void)                                                                \
  X(void, DeleteStatus, TF_Status *)                                                             \
  X(void, SetStatus, TF_Status *, int, const char *)                                             \
  X(int, GetCode, const TF_Status *)                                                             \
  X(int, TensorType, const TF_Tensor *)                                                          \
  X(int, NumDims, const TF_Tensor *)                                                             \
  X(int64_t, Dim, const TF_Tensor *, int)                                                        \
  X(int64_t, TensorElementCount, const TF_Tensor *)                                              \
  X(void *, TensorData, const TF_Tensor *)                                                       \
  X(void, DeleteTensor, TF_Tensor *)                                                             \
  X(TF_OpDefinitionBuilder *, NewOpDefinitionBuilder, const char *)                              \
  X(void, OpDefinitionBuilderAddAttr, TF_OpDefinitionBuilder *, const char *)                    \
  X(void, OpDefinitionBuilderAddInput, TF_OpDefinitionBuilder *, const char *)                   \
  X(void, OpDefinitionBuilderAddOutput, TF_OpDefinitionBuilder *, const char *)                  \
  X(void, OpDefinitionBuilderSetShapeInferenceFunction, TF_OpDefinitionBuilder *,                \
    void (*)(TF_ShapeInferenceContext *, TF_Status *))                                           \
  X(void, ShapeInferenceContextSetUnknownShape, TF_ShapeInferenceContext *, TF_Status *)         \
  X(void, RegisterOpDefinition, TF_OpDefinitionBuilder *, TF_Status *)                           \
  X(TF_KernelBuilder *, NewKernelBuilder, const char *, const char *,                            \
    void *(*)(TF_OpKernelConstruction *), void (*)(void *, TF_OpKernelContext *),                \
    void (*)(void *))                                                                            \
  X(void, RegisterKernelBuilder, const char *, TF_KernelBuilder *, TF_Status *)                  \
  X(int, NumInputs, TF_OpKernelContext *)                                                        \
  X(void, GetInput, TF_OpKernelContext *, int, TF_Tensor **, TF_Status *)                        \
  X(int, ExpectedOutputDataType, TF_OpKernelContext *, int)                                      \
  X(TF_Tensor *, AllocateOutput, TF_OpKernelContext *, int, int, const int64_t *, int, size_t,   \
    TF_Status *)                                                                                 \
  X(void, SetOutput, TF_OpKernelContext *, int, const TF_Tensor *, TF_Status *)                  \
  X(void, OpKernelContext_Failure, TF_OpKernelContext *, TF_Status *)

#define TF_STRING_FUNCTIONS(X)                              \
  X(const char *, StringGetDataPointer, const TF_TString *) \
  X(size_t, StringGetSize, const TF_TString *)              \
  X(void, StringCopy, TF_TString *, const char *, size_t)

#define DECLARE(result, name, ...) static result (*TF_##name)(__VA_ARGS__);
TF_FUNCTIONS(DECLARE)
TF_STRING_FUNCTIONS(DECLARE)

#ifdef __APPLE__
#define LOADED(name) dlopen("@rpath/libtensorflow_" name ".2.dylib", RTLD_LAZY | RTLD_NOLOAD)
#else
#define LOADED(name) dlopen("libtensorflow_" name ".so.2", RTLD_LAZY | RTLD_NOLOAD)
#endif
#define AND_FOUND(result, name, ...) &&(TF_##name = dlsym(library, "TF_" #name))

static inline bool find_tensorflow(void) {
  void *library = LOADED("framework");
  return library TF_FUNCTIONS(AND_FOUND);
}

/* Older versions keep these in the outer library, through which the inner one is searched too. */
static inline bool find_strings(void) {
  void *library = LOADED("cc");
  return library TF_STRING_FUNCTIONS(AND_FOUND);
}

/* The lists end in NULL. A failure leaves the op undefined, which native.py reports. */
static inline void register_op(const char *name, const char *const *attributes,
                               const char *const *inputs, const char *output,
                               void (*compute)(void *, TF_OpKernelContext *)) {
  TF_Status *status = TF_NewStatus();
  TF_OpDefinitionBuilder *op = TF_NewOpDefinitionBuilder(name);
  while (*attributes) TF_OpDefinitionBuilderAddAttr(op, *attributes++);
  while (*inputs) TF_OpDefinitionBuilderAddInput(op, *inputs++);
  TF_OpDefinitionBuilderAddOutput(op, output);
  /* Python sets the static shape. */
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status);
  if (TF_GetCode(status) == TF_OK)
    TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "CPU", NULL, compute, NULL), status);
  TF_DeleteStatus(status);
}

/* Calls `run` on the first `count` inputs, at most 8, and reports the status that it leaves. */
static inline void with_inputs(TF_OpKernelContext *context, int count,
                               void (*run)(TF_OpKernelContext *, TF_Tensor *const *, TF_Status *)) {
  TF_Status *status = TF_NewStatus();
  TF_Tensor *inputs[8] = {0};
  for (int i = 0; i < count && TF_GetCode(status) == TF_OK; i++)
    TF_GetInput(context, i, &inputs[i], status);
  if (TF_GetCode(status) == TF_OK) run(context, inputs, status);
  if (TF_GetCode(status) != TF_OK) TF_OpKernelContext_Failure(context, status);
  for (int i = 0; i < count; i++) TF_DeleteTensor(inputs[i]);
  TF_DeleteStatus(status);
}

#endif
