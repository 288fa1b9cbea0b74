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
  require(x.contiguous() || !generated || settings.cann >= kCann90, kUnsupported,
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

void suitsInitRouting(const Call& call) {
  constexpr int64_t kMostExperts = 10240;
  const Status status = byTiling(call);
  const auto number = [&](size_t argument) { return call.arguments[argument].word.integer; };
  const int64_t active = number(4), experts = number(6), count_type = number(8),
                quantisation = number(10);
  require(number(7) != 1 && quantisation != 0, kUnsupported,
          "padding to a capacity and static quantisation are not emulated");
  require(active >= -1 && number(7) == 0 && count_type >= 0 && count_type <= 2 &&
              std::abs(quantisation) == 1 && (number(12) == 0 || number(12) == 1),
          status, "an A2 has no such mode");
  Shape range = call.arguments[11].integers;
  if (range.empty()) range = {0, experts};
  require(range.size() == 2 && 0 <= range[0] && range[0] < range[1] &&
              range[1] <= std::min(experts, count_type == 2 ? kMostExperts / 2 : kMostExperts),
          status, range, " is no range within ", experts, " experts");
  const Shape &x = call.tensor(0).shape, &choices = call.tensor(1).shape;
  require(choices.size() == 2 && choices[0] == x[0], kRefused,
          "each token must have a row of experts");
  const int64_t all = product(choices), kept = active > 0 ? std::min(active, all) : all,
                span = range[1] - range[0];
  if (agree::given(call, 2) && (quantisation != 1 || call.tensor(2).shape != Shape{1, x[1]})) {
    agree::withShape(call, {2}, quantisation == 1 ? Shape{span, x[1]} : Shape{x[0]});
  }
  agree::withShape(call, {13}, {kept, x[1]});
  agree::withShape(call, {14}, {all});
  agree::withShape(call, {15}, count_type == 2 ? Shape{experts, 2} : Shape{span});
  agree::withShape(call, {16}, {kept});
  agree::withDtype(call.tensor(13), quantisation == 1 ? kInt8 : call.tensor(0).dtype);
  // Not a refusal, since CANN makes none.
  require(quantisation != 1 || call.tensor(0).dtype != kInt8, kUnsupported,
          "a card gives nothing defined for int8 that it is to quantise");
}

}  // namespace emulator
