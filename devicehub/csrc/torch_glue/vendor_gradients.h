#pragma once

#include "calls/operator.h"

namespace devicehub {

// devicehub.plugin.BackwardCall, with positions for its names.
struct BackwardCall {
  enum : int { kGradient = -1, kNone = -2 };

  std::string name;  // of the node
  c10::OperatorHandle op;
  // Of each of its arguments: one of those, or a position in the forward call's arguments and
  // results.
  std::vector<int> sources;
  std::vector<int> gives;  // for each of its first results, the argument whose gradient that is
  std::function<std::vector<at::Tensor>(const at::Tensor& gradient, const Stack& values)>
      differentiate_definition;
};

// `rule` may be null, and is never destroyed. Other calls go on to the operator's Autograd kernel.
void add_autograd_shortcut(const std::string& name, const BackwardCall* rule);

}  // namespace devicehub
