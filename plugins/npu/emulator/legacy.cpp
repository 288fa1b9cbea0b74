// The operator interface from before aclnn. torch_npu turns to it in silence whenever an aclnn
// operator is missing, so all but the operators that it has no other way to reach are errors.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <set>

#include "opapi/legacy_operators.h"
#include "runtime/stream.h"

namespace emulator {

struct TensorDesc {
  Layout layout;
  bool on_host = false;
};

extern "C" int aclrtMalloc(void**, size_t, int);
extern "C" int aclrtMemcpy(void*, size_t, const void*, size_t, int);
extern "C" int aclrtSynchronizeStream(Stream*);
extern "C" int aclrtFree(void*);
extern "C" const char* aclGetRecentErrMsg();

// The names of the flags that are true. No emulated operator has attributes of another type.
struct Attributes {
  std::set<std::string> set;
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

// An input on the host is uploaded, and its copy noted so that it can be freed.
TensorHandle* describe(const TensorDesc* desc, const DataBuffer* buffer,
                       std::vector<void*>& uploads) {
  if (pointee(desc).layout.dtype == kUndefinedType) return nullptr;
  require(itemSize(pointee(desc).layout.dtype), kRefused, "the data type is not emulated");
  TensorHandle* tensor = TensorHandle::create();
  Layout& layout = tensor->layout = desc->layout;
  layout.strides.assign(layout.rank(), 1);
  for (int64_t axis = layout.rank() - 1; axis > 0; --axis) {
    layout.strides[axis - 1] = layout.strides[axis] * layout.shape[axis];
  }
  // Base formats are only labels here.
  if (!isPrivate(layout.format)) layout.format = kND;
  tensor->address = pointee(buffer).address;
  if (const size_t bytes = layout.numel() * itemSize(layout.dtype); desc->on_host && bytes > 0) {
    require(aclrtMalloc(&tensor->address, bytes, 0) == kSuccess, kOutOfMemory,
            "no room for an input");
    uploads.push_back(tensor->address);
    require(aclrtMemcpy(tensor->address, bytes, buffer->address, bytes, 1) == kSuccess, kInternal,
            "an input could not be uploaded");
  }
  return tensor;
}

struct Operands {
  int count;
  const TensorDesc* const* descs;
  const DataBuffer* const* buffers;
};

void run(std::string_view name, Operands inputs, Operands outputs, const Attributes* attributes,
         Stream* stream) {
  require(name == "Identity" || name == "ApplyAdamW", kNoLegacyOperator, "the legacy operator ",
          name, " is not emulated");
  const Operator& op = name == "Identity" ? identity() : applyAdamW();
  std::vector<TensorHandle*> tensors;
  std::vector<void*> uploads;
  for (const auto& [count, descs, buffers] : {inputs, outputs}) {
    for (int i = 0; i < count; ++i) tensors.push_back(describe(descs[i], buffers[i], uploads));
  }
  std::vector<Word> words;
  for (const TensorHandle* tensor : tensors) words.push_back({tensor});
  if (name == "ApplyAdamW") {
    for (const char* flag : {"amsgrad", "maximize"})
      words.push_back({.integer = attributes && attributes->set.contains(flag)});
  }
  require(words.size() == op.parameters.size(), kBadArgument, name, " takes other arguments");
  uint64_t workspace;
  Executor* executor;
  int status = plan(op, words.data(), &workspace, &executor);
  if (status == kSuccess) status = launch(op, nullptr, 0, executor, stream);
  if (status == kSuccess && !uploads.empty()) status = aclrtSynchronizeStream(stream);
  std::ranges::for_each(uploads, aclrtFree);
  for (TensorHandle* tensor : tensors) {
    if (tensor) tensor->destroy();
  }
  if (status != kSuccess) fail(Status(status), name, " failed: ", aclGetRecentErrMsg());
}

// Off the main thread a failure waits on the stream, as a kernel's does. If this call returned it,
// torch_npu's launch thread would stop for good, and later operators would silently do nothing.
int execute(const char* call, const char* type, Operands inputs, Operands outputs,
            const Attributes* attributes, Stream* stream) {
  return api(call, [&] {
    const std::string_view name = &pointee(type);
    if (tracing()) traceMembers("\"legacy\":" + jsonString(name));
    try {
      run(name, inputs, outputs, attributes, stream);
    } catch (const Error& error) {
      if (gettid() == getpid()) throw;
      const auto lock = lockRuntime();
      enqueue(currentStream(stream), {call, [error] { throw error; }});
    }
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

ACL_API int aclSetTensorPlaceMent(TensorDesc* desc, int placement) {
  return api(__func__, [&] { pointee(desc).on_host = placement != 0; });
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
                                   DataBuffer* const* output_buffers, const Attributes* attributes,
                                   int /*engine*/, int /*compile*/, const char* /*path*/,
                                   Stream* stream) {
  return execute(__func__, type, {inputs, input_descs, input_buffers},
                 {outputs, output_descs, output_buffers}, attributes, stream);
}

ACL_API int aclopCompileAndExecuteV2(const char* type, int inputs, TensorDesc** input_descs,
                                     DataBuffer** input_buffers, int outputs,
                                     TensorDesc** output_descs, DataBuffer** output_buffers,
                                     Attributes* attributes, int /*engine*/, int /*compile*/,
                                     const char* /*path*/, Stream* stream) {
  return execute(__func__, type, {inputs, input_descs, input_buffers},
                 {outputs, output_descs, output_buffers}, attributes, stream);
}

ACL_API Attributes* aclopCreateAttr() { return new Attributes; }
ACL_API void aclopDestroyAttr(const Attributes* attributes) { delete attributes; }

ACL_API int aclopSetAttrBool(Attributes* attributes, const char* name, uint8_t value) {
  return api(__func__, [&] {
    if (value) pointee(attributes).set.insert(&pointee(name));
  });
}

// No emulated operator has a use for these. They are accepted so that the error comes from the call
// that names the operator.
#define UNUSED(name) \
  ACL_API int name() { return kSuccess; }

UNUSED(aclopSetAttrDataType)
UNUSED(aclopSetAttrFloat)
UNUSED(aclopSetAttrInt)
UNUSED(aclopSetAttrListBool)
UNUSED(aclopSetAttrListFloat)
UNUSED(aclopSetAttrListInt)
UNUSED(aclopSetAttrListListInt)
UNUSED(aclopSetAttrString)
UNUSED(aclSetTensorDescName)

}  // namespace emulator
