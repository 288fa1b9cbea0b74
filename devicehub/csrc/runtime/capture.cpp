#include "runtime/capture.h"

#include <c10/util/ScopeExit.h>

#include "runtime/generator.h"
#include "tensors/storage.h"

namespace devicehub {

std::pair<const GraphGenerator&, uint64_t> Capture::draw(
    const std::optional<at::Generator>& generator, int card, uint64_t increment) {
  const at::Generator chosen = generator_or_default(generator, card);
  auto known = std::find_if(generators.begin(), generators.end(),
                            [&](const GraphGenerator& entry) { return entry.generator == chosen; });
  if (known == generators.end()) {
    // Not from the graph's pool, whose memory its earlier kernels may overwrite on each replay.
    const uint8_t stream = std::exchange(thread_state.stream[card], 0);
    const auto restore = c10::make_scope_exit([&] { thread_state.stream[card] = stream; });
    const Spec word = contiguous_spec({1}, at::kLong);
    known = generators.insert(known, {chosen, new_tensor(word, card), new_tensor(word, card)});
  }
  return {*known, std::exchange(known->increment, known->increment + whole_steps(increment))};
}

}  // namespace devicehub
