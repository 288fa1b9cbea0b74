// The operator interface from before aclnn. torch_npu turns to it in silence whenever an aclnn
// operator is missing, so all but the operators that it has no other way to reach are errors.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>
#include <sstream>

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

struct Attribute {
  double number = 0;
  std::string text;
  bool operator==(const Attribute&) const = default;
};

struct Attributes : std::map<std::string, Attribute> {};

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

// This interface has no offsets, so a view's position is in its address.
void place(TensorHandle& tensor, void* address) {
  Layout& layout = tensor.layout;
  const int64_t past_boundary =
      isPrivate(layout.format) ? 0 : reinterpret_cast<uintptr_t>(address) % 32;
  const int64_t skipped = past_boundary / itemSize(layout.dtype);
  tensor.address = static_cast<char*>(address) - skipped * itemSize(layout.dtype);
  layout.offset += skipped;
  if (skipped) layout.storage_shape = {product(layout.storage_shape) + skipped};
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
  if (pointee(buffer).address && !desc->on_host) place(*tensor, buffer->address);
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

// ViewCopy takes two storages, each followed on the host by a view's sizes, strides and offset.
TensorHandle* describeView(Operands inputs, int storage) {
  const auto numbers = [&](int i) {
    const TensorDesc& desc = pointee(inputs.descs[storage + i]);
    require(desc.on_host && desc.layout.dtype == kInt64, kNoLegacyOperator,
            "a view must be given as int64 on the host");
    const auto* first = static_cast<const int64_t*>(pointee(inputs.buffers[storage + i]).address);
    return Shape(first, first + desc.layout.numel());
  };
  Layout layout{.shape = numbers(1),
                .strides = numbers(2),
                .dtype = pointee(inputs.descs[storage]).layout.dtype};
  require(itemSize(layout.dtype), kRefused, "the data type is not emulated");
  layout.offset = numbers(3).at(0);
  layout.storage_shape = {layout.extent()};
  TensorHandle* tensor = TensorHandle::create();
  tensor->layout = layout;
  place(*tensor, pointee(inputs.buffers[storage]).address);
  return tensor;
}

void addAttributes(std::vector<Word>& words, const LegacyOperator& legacy, Attributes& attributes) {
  // Of these, only the value that torch_npu gives is emulated.
  static const std::pair<const char*, Attribute> kUsual[] = {{"activation", {.text = "tanh"}},
                                                             {"cell_clip", {-1}},
                                                             {"forget_bias", {0}},
                                                             {"num_proj", {0}},
                                                             {"reset_after", {1}},
                                                             {"time_major", {1}},
                                                             {"use_peephole", {0}}};
  for (const auto& [name, usual] : kUsual) {
    require(!attributes.contains(name) || attributes[name] == usual, kNoLegacyOperator, "this ",
            name, " is not emulated");
  }
  std::istringstream names(legacy.attributes);
  for (std::string name; names >> name && words.size() < legacy.op.parameters.size();) {
    const Attribute& given = attributes[name];
    const Kind kind = legacy.op.parameters[words.size()].kind;
    words.push_back(kind == Kind::kString  ? Word{given.text.c_str()}
                    : kind == Kind::kFloat ? Word{.real = given.number}
                                           : Word{.integer = int64_t(given.number)});
  }
}

void run(std::string_view name, Operands inputs, Operands outputs, Attributes attributes,
         Stream* stream) {
  const LegacyOperator* legacy = findLegacy(name);
  require(legacy, kNoLegacyOperator, "the legacy operator ", name, " is not emulated");
  const Operator& op = legacy->op;
  std::vector<TensorHandle*> tensors;
  std::vector<void*> temporaries;
  if (name == "ViewCopy" && inputs.count == 8) {
    tensors = {describeView(inputs, 4), describeView(inputs, 0)};
  } else {
    for (const auto& [count, descs, buffers] : {inputs, outputs}) {
      for (int i = 0; i < count; ++i)
        tensors.push_back(describe(descs[i], buffers[i], temporaries));
      // Optional inputs at the end may be left out.
      while (tensors.size() < op.parameters.size() && op.parameters[tensors.size()].optional &&
             op.parameters[tensors.size()].kind == Kind::kTensor) {
        tensors.push_back(nullptr);
      }
    }
  }
  std::vector<Word> words;
  for (const TensorHandle* tensor : tensors) words.push_back({tensor});
  require(std::ssize(words) == std::ranges::count_if(op.parameters, &Parameter::holdsTensors),
          kBadArgument, name, " takes other arguments");
  addAttributes(words, *legacy, attributes);
  uint64_t bytes;
  void* workspace = nullptr;
  Executor* executor;
  int status = plan(op, words.data(), &bytes, &executor);
  if (status == kSuccess && bytes > 0) status = aclrtMalloc(&workspace, bytes, 0);
  if (workspace) temporaries.push_back(workspace);
  if (status == kSuccess) status = launch(op, workspace, bytes, executor, stream);
  if (status == kSuccess && !temporaries.empty()) status = aclrtSynchronizeStream(stream);
  std::ranges::for_each(temporaries, aclrtFree);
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
      run(name, inputs, outputs, attributes ? *attributes : Attributes(), stream);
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
  return api(__func__, [&] { pointee(attributes)[&pointee(name)].number = value != 0; });
}

ACL_API int aclopSetAttrInt(Attributes* attributes, const char* name, int64_t value) {
  return api(__func__, [&] { pointee(attributes)[&pointee(name)].number = value; });
}

ACL_API int aclopSetAttrFloat(Attributes* attributes, const char* name, float value) {
  return api(__func__, [&] { pointee(attributes)[&pointee(name)].number = value; });
}

ACL_API int aclopSetAttrString(Attributes* attributes, const char* name, const char* value) {
  return api(__func__, [&] { pointee(attributes)[&pointee(name)].text = &pointee(value); });
}

// No emulated operator has a use for these. They are accepted so that the error comes from the call
// that names the operator.
#define UNUSED(name) \
  ACL_API int name() { return kSuccess; }

UNUSED(aclopSetAttrDataType)
UNUSED(aclopSetAttrListBool)
UNUSED(aclopSetAttrListFloat)
UNUSED(aclopSetAttrListInt)
UNUSED(aclopSetAttrListListInt)
UNUSED(aclSetTensorDescName)

}  // namespace emulator
