// The entry points of inference attention, and the merging of attention to parts of the keys.
#include <ATen/ops/stack.h>

#include "opapi/operators/infer_call.h"

namespace emulator {

// A kernel with this one parameter finds its arguments itself.
template <>
struct Passing<const Frame&> : ByPointer<Kind::kTensor> {
  static const Frame& read(Frame& frame, size_t) { return frame; }
};

namespace infer {
namespace {

constexpr Dtypes kHalves = F16 | BF16;

// With `lists`, key and value are lists of tensors.
template <Name name, bool lists>
consteval auto typeOf() {
  using std::type_identity;
  if constexpr (name == kKey || name == kValue)
    return std::conditional<lists, List, In>();
  else if constexpr (name == kQuery)
    return type_identity<In>();
  else if constexpr (name == kOut)
    return type_identity<Out>();
  else if constexpr (name == kLse)
    return type_identity<OptOut>();
  else if constexpr (name <= kValueOffset || name >= kInt8Query)
    return type_identity<Opt>();
  else if constexpr (name <= kPrefixLength)
    return type_identity<OptInts>();
  else if constexpr (name == kScale)
    return type_identity<double>();
  else if constexpr (name == kLayout)
    return type_identity<Text>();
  else if constexpr (name == kWantsLse)
    return type_identity<bool>();
  else
    return type_identity<int64_t>();
}

// None for what is not a tensor. An int32 cache holds int4.
constexpr Dtypes dtypesOf(Name name, bool lists) {
  if (name == kKey || name == kValue) return kHalves | I8 | (lists ? I32 : 0);
  if (name == kQuery || name == kOut || name == kPrefix) return kHalves | I8;
  if (name == kMask) return BOOL | BYTES;
  if (name == kTable) return I32;
  // CANN does not look at a logsumexp that was not asked for.
  if (name == kLse) return FLOATS;
  if (name < kOut) return kHalves;
  if (name <= kValueOffset || name == kInt8Rope) return FLOATS;
  if (name == kLeftPadding) return I64;
  if (name == kInt8Output) return F32 | BF16;
  return name == kInt8Query ? F32 : 0;
}

// An operator, by the names of its parameters.
template <bool lists, Name... names>
struct Form : Prototype<typename decltype(typeOf<names, lists>())::type...> {
  static constexpr Name kNames[] = {names...};

  template <bool reads_lengths = true>
  static constexpr Limits limits() {
    Limits limits = moves({0}).rank(3, 4).check(
        [](const Call& call) { check(Request(call, kNames), reads_lengths); });
    size_t position = 0;
    for (const Name name : kNames) {
      if (const Dtypes dtypes = dtypesOf(name, lists)) limits.dtypes[position++] = dtypes;
    }
    return lists ? limits.generated() : limits;
  }

  static void kernel(const Frame& frame) { attend(Request(frame.call(), kNames), frame); }
};

template <Name... rest>
using Fused = Form<true, kQuery, kKey, kValue, kBias, kMask, kQueryLengths, kKeyLengths, kInt8Query,
                   kInt8Query, kInt8Query, kInt8Output, kInt8Output, kScales, kOffsets, kTable,
                   kLeftPadding, kLeftPadding, kKeyScale, kKeyOffset, kValueScale, kValueOffset,
                   kPrefix, kPrefix, kPrefixLength, kQueryRope, kKeyRope, kInt8Rope, rest...>;
using V3 = Fused<kHeads, kScale, kBefore, kAfter, kLayout, kKeyHeads, kMode, kPrecision, kBlockSize,
                 kScalesMode, kWantsLse, kKeyScaleMode, kValueScaleMode, kOut, kLse>;
using V4 = Fused<kInt8Query, kSinks, kHeads, kScale, kBefore, kAfter, kLayout, kKeyHeads, kMode,
                 kPrecision, kBlockSize, kScalesMode, kWantsLse, kKeyScaleMode, kValueScaleMode,
                 kQueryScaleMode, kOut, kLse>;
using Prompt = Form<false, kQuery, kKey, kValue, kBias, kMask, kQueryLengths, kKeyLengths,
                    kInt8Query, kInt8Query, kInt8Query, kInt8Output, kInt8Output, kHeads, kScale,
                    kBefore, kAfter, kLayout, kKeyHeads, kMode, kPrecision, kOut>;
using Incre = Form<true, kQuery, kKey, kValue, kBias, kMask, kKeyLengths, kInt8Query, kInt8Query,
                   kInt8Query, kInt8Output, kInt8Output, kScales, kOffsets, kTable, kLeftPadding,
                   kHeads, kScale, kLayout, kKeyHeads, kBlockSize, kPrecision, kOut>;

template <class F>
constexpr auto kKernel = &F::kernel;

// No call of the emulator's needs more.
constexpr uint64_t kLargestWorkspace = 4096;

// Phase one for any lengths. Its executor is only there to be destroyed.
template <const Operator& op, class... Ts>
constexpr auto largestWorkspace(Prototype<Ts...>) {
  return +[](typename Passing<Ts>::C... arguments, uint64_t* bytes, Executor** executor) {
    const int status = Prototype<Ts...>::template phaseOne<op>(arguments..., bytes, executor);
    if (status == kSuccess) *bytes = kLargestWorkspace;
    return status;
  };
}

void suitsUpdate(const Call& call) {
  const auto &lses = call.arguments[0].tensors, &outs = call.arguments[1].tensors;
  const int64_t kind = call.arguments[2].word.integer;
  require(kind == call.arguments[4].present, kRefused,
          "updateType must be 1 with lseOut, and 0 without");
  require(!lses.empty() && lses.size() <= 128 && lses.size() == outs.size(), kRefused,
          "there must be 1 to 128 parts, each with an output and a logsumexp");
  const Layout& out = call.tensor(3);
  require(out.rank() == 2 && out.shape[1] % 8 == 0 && 0 < out.shape[1] && out.shape[1] <= 512,
          kRefused, "the output must be a matrix, with a multiple of 8 columns up to 512");
  for (size_t i = 0; i < lses.size(); ++i) {
    require(call.tensors[lses[i]].shape == Shape{out.shape[0]} &&
                call.tensors[outs[i]].shape == out.shape,
            kRefused, "part ", i, " does not suit an output of shape ", out.shape);
    agree::withDtype(call.tensors[outs[i]], out.dtype);
  }
  agree::withShape(call, {4}, {out.shape[0]});
}

}  // namespace

ACL_EXPORT(FusedV3, aclnnFusedInferAttentionScoreV3, V3, V3::limits(), kKernel<V3>, -1);
ACL_EXPORT(FusedV4, aclnnFusedInferAttentionScoreV4, V4, V4::limits(), kKernel<V4>, -1);
ACL_EXPORT(Prompt, aclnnPromptFlashAttentionV3, Prompt, Prompt::limits(), kKernel<Prompt>, -1);
ACL_EXPORT(Incre, aclnnIncreFlashAttentionV4, Incre, Incre::limits(), kKernel<Incre>, -1);

ACL_OPERATOR(LargestV3, aclnnFusedInferAttentionScoreV3, V3, V3::limits<false>(), kKernel<V3>, -1);
ACL_OPERATOR(LargestV4, aclnnFusedInferAttentionScoreV4, V4, V4::limits<false>(), kKernel<V4>, -1);
ACLNN_SYMBOL(aclnnFusedInferAttentionScoreV3GetMaxWorkspaceSize, kLargestV3,
             largestWorkspace<kLargestV3>(V3()));
ACLNN_SYMBOL(aclnnFusedInferAttentionScoreV4GetMaxWorkspaceSize, kLargestV4,
             largestWorkspace<kLargestV4>(V4()));

// A part without keys has an infinite logsumexp, and counts for nothing.
ACLNN(AttentionUpdate, takes({F32, FLOATS, FLOATS, F32}).rank(1, 1).check(suitsUpdate),
      [](List lses, List outs, int64_t, Out, OptOut) {
        const Tensor given = at::stack(lses), unused = given.isinf();
        const Tensor lse = given.masked_fill(unused, -std::numeric_limits<float>::infinity());
        const Tensor parts = at::stack(outs) * lse.softmax(0).unsqueeze(-1);
        return std::tuple(parts.masked_fill(unused.unsqueeze(-1), 0).sum(0), lse.logsumexp(0));
      });

}  // namespace infer
}  // namespace emulator
