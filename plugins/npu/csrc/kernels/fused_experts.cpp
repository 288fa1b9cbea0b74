// torch_npu's operators for mixtures of experts, which devicehub_npu/fused/ defines.
#include <algorithm>

#include "kernel.h"

namespace npu {
namespace {

const auto Permute =
    aclnn<In, Aux, Int, Flag, Out, AuxOut>("MoeTokenPermute", kCoreFloats, 2).generated();
const auto PermuteGrad =
    aclnn<In, Aux, Int, Flag, Out>("MoeTokenPermuteGrad", kCoreFloats, 2).generated();
const auto Unpermute =
    aclnn<In, Aux, Aux, Flag, Ints, Out>("MoeTokenUnpermute", kCoreFloats, 2).generated();
const auto UnpermuteGrad =
    aclnn<In, In, Aux, Aux, Flag, Ints, Out, AuxOut>("MoeTokenUnpermuteGrad", kCoreFloats, 2)
        .generated();

constexpr int64_t kMostChoices = 512;

void check_tokens(const Tensor& tokens, bool padded) {
  decline_if(padded, "an A2 has no padded mode");
  decline_if(tokens.rank() != 2 || tokens.numel() == 0, "the tokens are no matrix, or are empty");
}

// `choices` has a row for each token: its experts, or their weights.
int64_t choice_count(const Tensor& choices) {
  decline_if(choices.rank() != 1 && choices.rank() != 2, "the choices are no vector or matrix");
  int64_t count = choices.rank() == 2 ? choices.sizes[1] : 1;
  decline_if(count == 0 || count > kMostChoices, "a token takes 1 to 512 experts");
  return count;
}

void check_places(const Tensor& places, const Tensor& permuted, const Tensor& choices) {
  decline_if(!places.is(kI32) || places.rank() != 1 || places.numel() < permuted.sizes[0] ||
                 (choices && choices.numel() != places.numel()),
             "the sorted indices do not suit the tokens");
}

void permute(Plan& plan, const Tensor& tokens, const Tensor& indices, Value wanted, bool padded) {
  check_tokens(tokens, padded);
  int64_t all = tokens.sizes[0] * choice_count(indices), count = wanted.integer();
  decline_if(indices.numel() != all || !indices.is(kIndices), "the indices do not suit the tokens");
  count = count > 0 ? std::min(count, all) : all + count;
  decline_if(count <= 0, "no token is left");
  Tensor permuted = plan.make_output(tokens.dtype, {count, tokens.sizes[1]});
  plan.call(Permute, {tokens, indices, count, false, permuted, plan.make_output(DH_INT32, {all})});
}

void permute_grad(Plan& plan, const Tensor& tokens, const Tensor& grad, const Tensor& indices,
                  const Tensor& places, bool padded) {
  check_tokens(grad, padded);
  check_places(places, grad, indices);
  decline_if(grad.dtype != tokens.dtype, "the gradient has another dtype");
  int64_t choices = choice_count(indices);
  Tensor out = plan.make_output(grad.dtype, {places.numel() / choices, grad.sizes[1]});
  plan.call(PermuteGrad, {grad, places, choices, false, out});
}

Dims unpermuted_sizes(const Tensor& permuted, const Tensor& places, const Tensor& probs,
                      bool padded) {
  check_tokens(permuted, padded);
  check_places(places, permuted, probs);
  decline_if(probs && (probs.rank() != 2 || !probs.is(kCoreFloats)), "probs is no float matrix");
  return {places.numel() / (probs ? choice_count(probs) : 1), permuted.sizes[1]};
}

void unpermute(Plan& plan, const Tensor& permuted, const Tensor& places, const Tensor& probs,
               bool padded) {
  Tensor out = plan.make_output(permuted.dtype, unpermuted_sizes(permuted, places, probs, padded));
  plan.call(Unpermute, {permuted, places, probs, false, Dims{1}, out});
}

void unpermute_grad(Plan& plan, const Tensor& permuted, const Tensor& grad, const Tensor& places,
                    const Tensor& probs, bool padded) {
  decline_if(grad.sizes != unpermuted_sizes(permuted, places, probs, padded) ||
                 grad.dtype != permuted.dtype,
             "the gradient does not suit the tokens");
  Tensor of_tokens = plan.make_output(permuted.dtype, permuted.sizes);
  Tensor of_probs =
      probs ? plan.make_output(probs.dtype, probs.sizes) : plan.make_output(grad.dtype, {0});
  if (!probs) of_probs = plan.scratch(grad.dtype, {places.numel(), 1});
  plan.call(UnpermuteGrad, {permuted, grad, places, probs, false, Dims{1}, of_tokens, of_probs});
}

const Kernels kernels{
    {"npu::npu_moe_token_permute", "tokens indices num_out_tokens padded_mode", DH_MAKES_OUTPUTS,
     permute},
    {"npu::npu_moe_token_permute_grad",
     "tokens grad_permuted_tokens indices sorted_indices padded_mode", DH_MAKES_OUTPUTS,
     permute_grad},
    {"npu::npu_moe_token_unpermute",
     "permuted_tokens sorted_indices probs padded_mode restore_shape", DH_MAKES_OUTPUTS, unpermute},
    {"npu::npu_moe_token_unpermute_grad",
     "permuted_tokens grad_unpermuted_tokens sorted_indices probs padded_mode restore_shape",
     DH_MAKES_OUTPUTS, unpermute_grad},
};

}  // namespace
}  // namespace npu
