// The kernels and copies of a compiled graph, prepared for one set of inputs' shapes. Running it
// involves no dispatcher and no view, and makes no tensor but its results.
#pragma once

#include "plans/plan.h"

namespace devicehub {

struct LaunchList {
  // The memory of one storage.
  struct Region {
    size_t bytes = 0;
    int input = -1;  // the first that has this storage
    int first_step = -1;
    int last_step = -1;
    bool written = false;
    bool returned = false;
    bool made_by_kernel = false;
    std::optional<size_t> arena_offset;
  };

  struct Place {
    int region = -1;  // none for a storage of no bytes
    size_t offset = 0;
  };

  struct Step {
    // A kernel, with a place for each of its slots, and the outputs that it makes itself.
    std::shared_ptr<Plan> plan;
    const Operator* op = nullptr;
    std::string description;
    c10::SmallVector<Place, 4> places;
    std::vector<std::pair<int, Spec>> made;
    // Or a copy to the first place, from the second or else of `constant`.
    size_t bytes = 0;
    std::string constant;

    std::vector<int> allocated_before;
    std::vector<int> freed_after;
  };

  struct Output {
    enum class Kind { kConstant, kInput, kEarlierOutput, kViewOfInput, kDetachedInput, kNew };
    Kind kind;
    int index = -1;  // of the input, the output or the region
    c10::IValue constant;
    Spec spec;
    int64_t offset = 0;
    size_t storage_bytes = 0;
  };

  // Once all steps and outputs are there.
  void plan_memory();

  // Lets go of each input after its last use.
  Stack run(Stack inputs) const;

  int card = 0;
  std::vector<Region> regions;
  std::vector<Step> steps;
  std::vector<Output> outputs;
  std::vector<int> changed_inputs;  // whose versions rise
  std::vector<std::pair<Operator*, Route>> routes;
  size_t arena_bytes = 0;
};

}  // namespace devicehub
