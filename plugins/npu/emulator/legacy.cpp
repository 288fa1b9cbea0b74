// The operator interface from before aclnn. torch_npu casts formats with its Identity, and turns
// to it in silence whenever an aclnn operator is missing, so every other operator is an error.
#include <algorithm>
#include <cstdio>
#include <map>

#include "opapi/identity.h"
#include "runtime/api.h"

namespace emulator {

struct TensorDesc {
  Layout layout;
};

struct DataBuffer {
  void* address;
};

namespace {

constexpr int kJitCompile = 10;

std::mutex options_mutex;
auto& options = *new std::map<int, std::string>{{kJitCompile, "disable"}};

std::string option(int name) {
  const std::lock_guard lock(options_mutex);
  return options[name];
}

TensorHandle* describe(const TensorDesc* desc, const DataBuffer* buffer) {
  require(itemSize(pointee(desc).layout.dtype), kRefused, "the data type is not emulated");
  TensorHandle* tensor = TensorHandle::create();
  Layout& layout = tensor->layout = desc->layout;
  layout.strides.assign(layout.rank(), 1);
  for (int64_t axis = layout.rank() - 1; axis > 0; --axis) {
    layout.strides[axis - 1] = layout.strides[axis] * layout.shape[axis];
  }
  // Between base formats Identity moves no element.
  if (!isPrivate(layout.format)) layout.format = kND;
  tensor->address = pointee(buffer).address;
  return tensor;
}

int execute(const char* call, const char* type, int inputs, const TensorDesc* const* input_descs,
            const DataBuffer* const* input_buffers, int outputs,
            const TensorDesc* const* output_descs, const DataBuffer* const* output_buffers,
            Stream* stream) {
  return api(call, [&] {
    const std::string_view name = &pointee(type);
    if (name != "Identity" || inputs != 1 || outputs != 1) {
      if (tracing()) traceMembers("\"legacy\":" + quoted(name));
      fail(kNoLegacyOperator, "the legacy operator ", name, " is not emulated");
    }
    TensorHandle* source = describe(pointee(input_descs), pointee(input_buffers));
    TensorHandle* target = describe(pointee(output_descs), pointee(output_buffers));
    const Word words[] = {{source}, {target}};
    uint64_t workspace;
    Executor* executor;
    int status = plan(identity(), words, &workspace, &executor);
    if (status == kSuccess) status = launch(identity(), nullptr, 0, executor, stream);
    source->destroy();
    target->destroy();
    require(status == kSuccess, Status(status), "Identity failed");
  });
}

}  // namespace

ACL_API int aclSetCompileopt(int name, const char* value) {
  return api(__func__, [&] {
    const std::lock_guard lock(options_mutex);
    options[name] = &pointee(value);
  });
}

ACL_API size_t aclGetCompileoptSize(int name) {
  const size_t length = option(name).size();
  return length ? length + 1 : 0;
}

ACL_API int aclGetCompileopt(int name, char* value, size_t size) {
  return api(__func__, [&] { std::snprintf(&pointee(value), size, "%s", option(name).c_str()); });
}

ACL_API TensorDesc* aclCreateTensorDesc(DataType dtype, int rank, const int64_t* sizes,
                                        Format format) {
  return apiHandle(__func__, [&] {
    const Shape shape(sizes, sizes + rank);
    return new TensorDesc{
        {.shape = shape, .storage_shape = shape, .dtype = dtype, .format = format}};
  });
}

ACL_API void aclDestroyTensorDesc(const TensorDesc* desc) { delete desc; }

ACL_API int aclSetTensorFormat(TensorDesc* desc, Format format) {
  return api(__func__, [&] {
    require(nameOf(format), kRefused, "format ", format, " is not emulated");
    pointee(desc).layout.format = format;
  });
}

ACL_API int aclSetTensorShape(TensorDesc* desc, int rank, const int64_t* sizes) {
  return api(__func__, [&] { pointee(desc).layout.storage_shape.assign(sizes, sizes + rank); });
}

ACL_API DataType aclGetTensorDescType(const TensorDesc* desc) { return desc->layout.dtype; }
ACL_API Format aclGetTensorDescFormat(const TensorDesc* desc) { return desc->layout.format; }
ACL_API size_t aclGetTensorDescNumDims(const TensorDesc* desc) { return desc->layout.rank(); }

ACL_API int aclGetTensorDescDimV2(const TensorDesc* desc, size_t axis, int64_t* size) {
  return api(__func__, [&] { pointee(size) = pointee(desc).layout.shape.at(axis); });
}

ACL_API DataBuffer* aclCreateDataBuffer(void* address, size_t /*bytes*/) {
  return new DataBuffer{address};
}

ACL_API int aclDestroyDataBuffer(const DataBuffer* buffer) {
  return api(__func__, [&] { delete buffer; });
}

ACL_API int aclopCompileAndExecute(const char* type, int inputs,
                                   const TensorDesc* const* input_descs,
                                   const DataBuffer* const* input_buffers, int outputs,
                                   const TensorDesc* const* output_descs,
                                   DataBuffer* const* output_buffers, const void* /*attributes*/,
                                   int /*engine*/, int /*compile*/, const char* /*path*/,
                                   Stream* stream) {
  return execute(__func__, type, inputs, input_descs, input_buffers, outputs, output_descs,
                 output_buffers, stream);
}

ACL_API int aclopCompileAndExecuteV2(const char* type, int inputs, TensorDesc** input_descs,
                                     DataBuffer** input_buffers, int outputs,
                                     TensorDesc** output_descs, DataBuffer** output_buffers,
                                     void* /*attributes*/, int /*engine*/, int /*compile*/,
                                     const char* /*path*/, Stream* stream) {
  return execute(__func__, type, inputs, input_descs, input_buffers, outputs, output_descs,
                 output_buffers, stream);
}

// Identity has no use for names, placements or attributes. They are accepted so that the error
// comes from the call that names the operator.
#define UNUSED_BY_IDENTITY(name) \
  ACL_API int name() { return kSuccess; }

ACL_API void* aclopCreateAttr() { return &options; }
UNUSED_BY_IDENTITY(aclopDestroyAttr)
UNUSED_BY_IDENTITY(aclopSetAttrBool)
UNUSED_BY_IDENTITY(aclopSetAttrDataType)
UNUSED_BY_IDENTITY(aclopSetAttrFloat)
UNUSED_BY_IDENTITY(aclopSetAttrInt)
UNUSED_BY_IDENTITY(aclopSetAttrListBool)
UNUSED_BY_IDENTITY(aclopSetAttrListFloat)
UNUSED_BY_IDENTITY(aclopSetAttrListInt)
UNUSED_BY_IDENTITY(aclopSetAttrListListInt)
UNUSED_BY_IDENTITY(aclopSetAttrString)
UNUSED_BY_IDENTITY(aclSetTensorDescName)
UNUSED_BY_IDENTITY(aclSetTensorPlaceMent)

}  // namespace emulator
