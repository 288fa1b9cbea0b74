// Declaring an aclnn operator: its prototype and its limits on an Atlas A2.
//
//   const auto Topk = aclnn<In, Int, Int, Flag, Flag, Out, AuxOut>("Topk", kNumbers);
//
// The parameters are those of aclnnTopkGetWorkspaceSize, less the last two. The dtypes and the
// largest rank are those of the first of its data tensors (In, Out, Ref and their lists). Further
// limits follow as calls: see Aclnn.
#pragma once

#include <atomic>
#include <typeinfo>
#include <utility>
#include <vector>

#include "cann.h"
#include "tensor.h"

namespace npu {

enum Parameter : uint8_t {
  In,
  Out,
  Ref,     // read and written
  Aux,     // an input with a dtype of its own: indices, a mask, statistics
  AuxOut,  // an output with a dtype of its own
  InList,
  OutList,
  AuxList,
  Scalar,
  Scalars,
  Ints,
  Axes,  // dimensions of the first tensor, where none means all
  Flags,
  Text,
  Flag,
  Int,
  Int32,
  Unsigned,
  Float,
  Double,
  Dtype,
  // The plan supplies the rest: calls leave them out.
  OutDtype,  // the dtype of the call's first Out
  MatmulMath,
  ConvolutionMath,
  ExactMath,
  Seed,
  Offset,
  UnsignedSeed,
  UnsignedOffset,
};

constexpr size_t kMaxParameters = 48;

constexpr bool is_data(Parameter parameter) {
  return parameter <= Ref || parameter == InList || parameter == OutList;
}
constexpr bool is_tensor(Parameter parameter) { return parameter <= AuxOut; }
constexpr bool is_list(Parameter parameter) { return parameter >= InList && parameter <= AuxList; }
constexpr bool is_output(Parameter parameter) {
  return parameter == Out || parameter == AuxOut || parameter == OutList;
}
constexpr bool is_descriptor(Parameter parameter) { return parameter <= Flags; }
constexpr bool is_supplied(Parameter parameter) { return parameter >= OutDtype; }

// An argument on its way to phase one.
union Word {
  void* handle;
  const char* text;
  int64_t integer;
  double real;
};

template <Parameter P>
auto as_c_argument(Word word) {
  if constexpr (is_tensor(P))
    return static_cast<acl::Tensor*>(word.handle);
  else if constexpr (is_list(P))
    return static_cast<acl::TensorList*>(word.handle);
  else if constexpr (P == Scalar)
    return static_cast<acl::Scalar*>(word.handle);
  else if constexpr (P == Scalars)
    return static_cast<acl::ScalarList*>(word.handle);
  else if constexpr (P == Ints || P == Axes)
    return static_cast<acl::IntArray*>(word.handle);
  else if constexpr (P == Flags)
    return static_cast<acl::BoolArray*>(word.handle);
  else if constexpr (P == Text)
    return word.text;
  else if constexpr (P == Flag)
    return word.integer != 0;
  else if constexpr (P == Int || P == Seed || P == Offset)
    return word.integer;
  else if constexpr (P == Int32)
    return static_cast<int32_t>(word.integer);
  else if constexpr (P == Float)
    return static_cast<float>(word.real);
  else if constexpr (P == Double)
    return word.real;
  else if constexpr (P == Dtype || P == OutDtype)
    return static_cast<acl::DataType>(word.integer);
  else if constexpr (P >= MatmulMath && P <= ExactMath)
    return static_cast<int8_t>(word.integer);
  else
    return static_cast<uint64_t>(word.integer);
}

struct Prototype {
  std::span<const Parameter> parameters;
  // Calls phase one through a pointer of its exact type.
  acl::Status (*invoke)(void* function, const Word*, uint64_t* workspace_size, acl::Executor**);
  const char* (*c_type)();  // the mangled name of that type
};

template <Parameter... P>
struct PrototypeOf {
  using Function = acl::Status(decltype(as_c_argument<P>({}))..., uint64_t*, acl::Executor**);
  static constexpr Parameter parameters[] = {P...};

  static acl::Status invoke(void* function, const Word* words, uint64_t* workspace_size,
                            acl::Executor** executor) {
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return reinterpret_cast<Function*>(function)(as_c_argument<P>(words[I])..., workspace_size,
                                                   executor);
    }(std::make_index_sequence<sizeof...(P)>());
  }
  static const char* c_type() { return typeid(Function).name(); }
  static constexpr Prototype prototype{parameters, invoke, c_type};
};

class Operator {
 public:
  struct Functions {
    void* phase_one;
    acl::Status (*launch)(void* workspace, uint64_t size, acl::Executor*, acl::Stream);
  };

  static Operator& declare(const char* name, const Prototype& prototype, Dtypes dtypes,
                           int max_rank);
  // Takes from every operator the dtypes that came after this release.
  static void limit_all_to(Release release);

  const char* name() const { return name_; }  // "aclnnTopk"
  bool is_installed() const { return functions().launch != nullptr; }
  Functions functions() const {
    if (!resolved_.load(std::memory_order_acquire)) resolve();
    return functions_;
  }

  const Prototype& prototype;
  Dtypes dtypes;
  const int max_rank;
  bool needs_dense_outputs = false;
  bool is_generated = false;
  bool is_reentrant = true;
  bool is_repeatable = true;
  std::vector<std::pair<Release, Dtypes>> added_dtypes;
  Operator* const previous;  // all operators form a list

 private:
  Operator(const char* name, const Prototype& prototype, Dtypes dtypes, int max_rank);
  void resolve() const;

  char name_[64];
  mutable Functions functions_{};
  mutable std::atomic<bool> resolved_{false};
};

// An operator that a call gives N arguments.
template <size_t N>
struct Aclnn {
  Operator* op;
  const Operator* operator->() const { return op; }
  operator const Operator*() const { return op; }

  // The operator writes each output as if it were contiguous. The plan gives it a temporary for one
  // that is not.
  Aclnn dense_outputs() const {
    op->needs_dense_outputs = true;
    return *this;
  }
  // In some release, CANN generates its phase one from a definition.
  Aclnn generated() const {
    op->is_generated = true;
    return dense_outputs();
  }
  // Its phase one keeps the arguments in globals, so only one thread may be in it.
  Aclnn not_reentrant() const {
    op->is_reentrant = false;
    return *this;
  }
  // Its executor may number the tensors otherwise than its prototype does, so none is kept.
  Aclnn not_repeatable() const {
    op->is_repeatable = false;
    return *this;
  }
  // Earlier releases lack these of its dtypes.
  Aclnn since(Release release, Dtypes dtypes) const {
    op->added_dtypes.emplace_back(release, dtypes);
    return *this;
  }
};

template <Parameter... P>
Aclnn<(size_t{!is_supplied(P)} + ...)> aclnn(const char* name, Dtypes dtypes,
                                             int max_rank = kMaxRank) {
  static_assert(sizeof...(P) <= kMaxParameters);
  return {&Operator::declare(name, PrototypeOf<P...>::prototype, dtypes, max_rank)};
}

}  // namespace npu
