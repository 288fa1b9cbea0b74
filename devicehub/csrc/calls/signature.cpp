#include "calls/signature.h"

#include <ATen/Context.h>

#include <bit>

#include "storage/tensors.h"

namespace devicehub {
namespace {

enum Tag : uint64_t {
  kNone = 1,
  kTensor,
  kBool,
  kInteger,
  kNumber,
  kReal,
  kComplex,
  kString,
  kList,
  kOther
};

class Writer {
 public:
  using Words = c10::SmallVectorImpl<uint64_t>;
  Writer(bool& is_complete, Words& form, Words& numbers, const int* storages)
      : is_complete_(is_complete), form_(form), numbers_(numbers), storage_(storages) {}

  // With `is_number`, an integer is a Scalar operand, not a dimension or the like.
  void add(const c10::IValue& value, bool is_number) {
    if (value.isTensor()) {
      add(value.toTensor());
    } else if (value.isInt()) {
      form_.push_back(kInteger);
      (is_number ? numbers_ : form_).push_back(value.toInt());
    } else if (value.isNone() || value.isGenerator()) {
      form_.push_back(kNone);
    } else if (value.isBool()) {
      form_.push_back(kBool | uint64_t{value.toBool()} << 8);
    } else if (value.isDouble()) {
      form_.push_back(kReal);
      numbers_.push_back(std::bit_cast<uint64_t>(value.toDouble()));
    } else if (value.isList()) {
      form_.push_back(kList | value.toListRef().size() << 8);
      indexes_ = true;
      for (const c10::IValue& item : value.toListRef()) add(item, is_number);
      indexes_ = false;
    } else if (value.isString()) {
      form_.push_back(kString | value.toStringRef().size() << 8);
      form_.append(value.toStringRef().begin(), value.toStringRef().end());
    } else if (value.isComplexDouble()) {
      form_.push_back(kComplex);
      numbers_.push_back(std::bit_cast<uint64_t>(value.toComplexDouble().real()));
      numbers_.push_back(std::bit_cast<uint64_t>(value.toComplexDouble().imag()));
    } else if (value.isUnsigned()) {
      form_.push_back(kNumber);
      numbers_.push_back(value.toUInt());
    } else {
      form_.push_back(kOther);
    }
  }

 private:
  void add(const at::Tensor& tensor) {
    if (!tensor.defined()) return form_.push_back(kNone);
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const c10::Device device = impl.device();
    const auto sizes = impl.sizes();
    const auto strides = impl.strides();
    const dh_packing* packing =
        device.is_privateuseone() ? packed_layout(impl.unsafe_storage()) : nullptr;
    const uint64_t bits = impl.is_conj() | impl.is_neg() << 1 | impl._is_zerotensor() << 2 |
                          impl.is_wrapped_number() << 3 | (packing != nullptr) << 4;
    const size_t start = form_.size();
    form_.resize_for_overwrite(start + 3 + 2 * sizes.size());
    uint64_t* word = form_.data() + start;
    *word++ = kTensor | bits << 8 | static_cast<uint64_t>(tensor.scalar_type()) << 16 |
              static_cast<uint64_t>(device.type()) << 24 |
              uint64_t{static_cast<uint8_t>(device.index())} << 32 | sizes.size() << 40;
    *word++ = *storage_++;
    *word++ = impl.storage_offset();
    int64_t last = impl.storage_offset();
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      *word++ = sizes[dim];
      *word++ = strides[dim];
      last += (sizes[dim] - 1) * strides[dim];
    }
    // A tensor whose storage has shrunk under it must not pass for one that was checked.
    if (impl.unsafe_storage() && last * impl.itemsize() >= impl.unsafe_storage().nbytes())
      form_[start] |= uint64_t{1} << 15;
    // Kernels are told the size of the storage that a view with gaps or repeats was taken from.
    if (last - impl.storage_offset() + 1 != impl.numel() && impl.unsafe_storage()) [[unlikely]]
      form_.push_back(impl.unsafe_storage().nbytes());
    if (packing) {
      form_.append({static_cast<uint64_t>(packing->format), packing->dtype,
                    static_cast<uint64_t>(packing->rank)});
      form_.append(packing->sizes, packing->sizes + packing->rank);
    }
    if (!device.is_cpu() || impl._is_zerotensor()) return;
    if (sizes.empty()) {
      uint64_t value[2] = {};
      std::memcpy(value, impl.data(), impl.itemsize());
      numbers_.append(std::begin(value), std::end(value));
    } else if (!indexes_ || c10::elementSize(tensor.scalar_type()) == 1) {
      is_complete_ = false;  // only indices are uploaded unread
    }
  }

  bool& is_complete_;
  Words& form_;
  Words& numbers_;
  const int* storage_;
  bool indexes_ = false;  // within a list, where a CPU tensor can only be an index or a mask
};

}  // namespace

bool add_signature(c10::ArrayRef<c10::IValue> values, const int* storages,
                   c10::SmallVectorImpl<uint64_t>& words) {
  bool is_complete = true;
  Writer writer(is_complete, words, words, storages);
  for (const c10::IValue& value : values) writer.add(value, false);
  return is_complete;
}

uint64_t hash_words(c10::ArrayRef<uint64_t> words, uint64_t seed) {
  const auto mixed = [](uint64_t hash, uint64_t word) {
    return (std::rotl(hash, 23) ^ word) * 0x9e3779b97f4a7c15;
  };
  // Two chains, which the processor works on at once.
  uint64_t other = words.size();
  for (size_t i = 1; i < words.size(); i += 2)
    seed = mixed(seed, words[i - 1]), other = mixed(other, words[i]);
  seed = mixed(mixed(seed, words.size() % 2 ? words.back() : 0), other ^ other >> 32);
  return seed ^ seed >> 32;
}

Signature::Signature(const Call& call) : op(call.op) {
  // Integer division, for one, gives the default dtype.
  form.append({reinterpret_cast<uint64_t>(&call.op),
               static_cast<uint64_t>(c10::get_default_dtype_as_scalartype()) << 8 | call.card |
                   uint64_t{at::globalContext().deterministicAlgorithms()} << 16});
  Writer writer(is_complete, form, numbers, call.storages.begin());
  const auto arguments = call.arguments();
  for (size_t i = 0; i < arguments.size(); ++i)
    writer.add(arguments[i], call.op.number_arguments >> (i % 64) & 1);
  form_hash = hash_words(form, 0);
}

void require_same_plan(const std::string& op, const std::string& kept, const std::string& fresh) {
  if (kept == fresh) return;
  ++failure_count();  // so that no other route is tried
  TORCH_CHECK(false, op, " depends on earlier calls: its kept plan has ", kept,
              ", but a new one has ", fresh, ".");
}

}  // namespace devicehub
