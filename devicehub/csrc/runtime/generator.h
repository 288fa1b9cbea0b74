// A counter-based generator: its whole state is a seed and an offset. Several can have one state.
#pragma once

#include "runtime/capture.h"

namespace devicehub {

struct RandomState {
  uint64_t seed;
  uint64_t offset;
};

at::Generator new_generator(int card);
const at::Generator& default_generator(int card);

at::Generator generator_or_default(const std::optional<at::Generator>& generator, int card);

// That of the state which the generator has now.
GraphGenerator& entry_for(Capture& capture, const at::Generator& generator);

// Rounds an increment up, so that offsets stay multiples of 4.
uint64_t whole_steps(uint64_t increment);

// Returns the state of `generator`, or of the card's default, and advances it.
RandomState draw(const std::optional<at::Generator>& generator, int card, uint64_t increment);

// Undoes the draws since `state`, which nothing has used.
void put_back(const std::optional<at::Generator>& generator, int card, RandomState state);

// A generator for a CPU kernel that runs in the device's place.
at::Generator cpu_generator_for(RandomState state);

}  // namespace devicehub
