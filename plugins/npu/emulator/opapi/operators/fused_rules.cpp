#include "opapi/operators/fused_rules.h"

#include <algorithm>

#include "nnopbase/agreement.h"
#include "runtime/error.h"

namespace emulator {

int64_t firstNumberOfKind(const Call& call, Kind kind) {
  const auto parameters = call.op->parameters;
  return call.arguments[std::ranges::find(parameters, kind, &Parameter::kind) - parameters.begin()]
      .word.integer;
}

void requireFirstDtypeThroughout(const Call& call, Status status) {
  for (const Layout& tensor : call.tensors) {
    require(tensor.dtype == call.tensors[0].dtype || tensor.numel() == 0, status,
            "the tensors differ in dtype");
  }
}

void halvesForGate(const Call& call) {
  const bool generated = call.op->limits.isGenerated();
  const bool backward = call.op->parameters[1].holdsTensors();
  const Status status = generated ? byTiling(call) : kRefused;
  requireFirstDtypeThroughout(call, status);
  const Layout& x = call.tensor(backward);
  // Not a refusal, since CANN makes none.
  require(x.contiguous() || !generated || settings.cann >= kCann90, kNotEmulated,
          "the input must be contiguous: a card would read it as if it were");
  int64_t dim = firstNumberOfKind(call, Kind::kInt64);
  if (dim < 0) dim += x.rank();
  require(dim >= 0 && dim < x.rank() && x.shape[dim] % 2 == 0, status, x.shape,
          " cannot be halved along axis ", dim);
  Shape half = x.shape;
  half[dim] /= 2;
  for (const Layout& tensor : call.tensors) {
    const bool whole = &tensor == &x || (backward && &tensor == &call.tensors.back());
    require(tensor.shape == (whole ? x.shape : half), status, tensor.shape,
            " does not suit an input of shape ", x.shape);
  }
}

void suitsClippedGate(const Call& call) {
  Shape half = call.tensor(0).shape;
  const int64_t rank = half.size(), dim = call.arguments[2].word.integer;
  require(-rank <= dim && dim < rank && half[(dim + rank) % rank] % 2 == 0, byTiling(call), half,
          " cannot be halved along axis ", dim);
  half[(dim + rank) % rank] /= 2;
  require(!call.arguments[1].present || call.tensor(1).rank() == 1, byTiling(call),
          "the groups' sizes must be a vector");
  agree::inDtype<0, 7>(call);
  agree::withShape(call, {7}, half);
}

void suitsRouting(const Call& call) {
  constexpr int64_t kMostChoices = 512;
  require(!firstNumberOfKind(call, Kind::kBool), byTiling(call), "an A2 has no padded mode");
  // A token's experts, or their weights.
  const std::string_view name = call.op->name;
  const size_t choices = name == "aclnnMoeTokenPermute"         ? 1
                         : name == "aclnnMoeTokenUnpermuteGrad" ? 3
                                                                : 0;
  if (!choices || !call.arguments[choices].present) return;
  const Shape &shape = call.tensor(choices).shape, &tokens = call.tensor(choices / 2).shape;
  require(!tokens.empty() && (shape.size() == 1 || shape.size() == 2) && shape[0] == tokens[0] &&
              (shape.size() == 1 || shape[1] <= kMostChoices),
          byTiling(call), "each token must have a row of at most ", kMostChoices, " choices");
}

}  // namespace emulator
