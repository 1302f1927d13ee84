/* The part of TensorFlow's stable C API that the op uses.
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

enum { TF_OK = 0, TF_INVALID_ARGUMENT = 3, TF_RESOURCE_EXHAUSTED = 8 };
enum { TF_FLOAT = 1 };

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
  X(void, GetInput, TF_OpKernelContext *, int, TF_Tensor **, TF_Status *)                        \
  X(int, ExpectedOutputDataType, TF_OpKernelContext *, int)                                      \
  X(TF_Tensor *, AllocateOutput, TF_OpKernelContext *, int, int, const int64_t *, int, size_t,   \
    TF_Status *)                                                                                 \
  X(void, OpKernelContext_Failure, TF_OpKernelContext *, TF_Status *)

#define DECLARE(result, name, ...) static result (*TF_##name)(__VA_ARGS__);
TF_FUNCTIONS(DECLARE)

#ifdef __APPLE__
#define TF_LIBRARY "@rpath/libtensorflow_framework.2.dylib"
#else
#define TF_LIBRARY "libtensorflow_framework.so.2"
#endif

static bool find_tensorflow(void) {
  void *library = dlopen(TF_LIBRARY, RTLD_LAZY | RTLD_NOLOAD);
#define AND_FOUND(result, name, ...) &&(TF_##name = dlsym(library, "TF_" #name))
  return library TF_FUNCTIONS(AND_FOUND);
}

#endif
