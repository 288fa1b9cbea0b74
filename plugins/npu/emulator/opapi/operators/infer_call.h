// One call of inference attention, whichever of CANN's four prototypes it came through.
#pragma once

#include "opapi/operators/attention_scores.h"

namespace emulator::infer {

// The arguments of all four.
enum Name {
  kQuery,
  kKey,
  kValue,
  kBias,
  kMask,
  kTable,
  kQueryRope,
  kKeyRope,
  kSinks,
  kOut,
  kLse,
  // What turns an int8 cache into floats: one pair for both key and value, or a pair for each.
  kScales,
  kOffsets,
  kKeyScale,
  kKeyOffset,
  kValueScale,
  kValueOffset,
  kQueryLengths,
  kKeyLengths,
  kPrefixLength,
  kHeads,
  kKeyHeads,
  kScale,
  kBefore,
  kAfter,
  kLayout,
  kMode,
  kPrecision,
  kBlockSize,
  kWantsLse,
  kScalesMode,
  kKeyScaleMode,
  kValueScaleMode,
  kQueryScaleMode,
  // Tensors that are not emulated. Each name stands for several.
  kInt8Query,
  kInt8Output,
  kInt8Rope,
  kLeftPadding,
  kPrefix,
};

struct Sizes {
  int64_t batch = 1, heads = 0, positions = 0, head = 0;
  bool operator==(const Sizes&) const = default;
};

// Its queries and its keys, counted within their batch. A packed layout has a single batch.
struct Sequence {
  int64_t batch, first_row, rows, first_column, columns;
};

class Request {
 public:
  // `names` has one for each of the call's arguments.
  Request(const Call& call, std::span<const Name> names);

  bool takes(Name name) const { return position(name) < names_.size(); }
  size_t position(Name name) const { return std::ranges::find(names_, name) - names_.begin(); }
  // Null for a tensor that is absent. An optional one without elements counts as absent.
  const Layout* tensor(Name name) const;
  int64_t integer(Name name) const { return argument(name).word.integer; }
  const Argument& argument(Name name) const;

  // Of a tensor that lies as the query does, or as the key does. They refuse any other.
  Sizes asQuery(const Layout& x, Text in_layout) const;
  Sizes asKey(const Layout& x) const;
  // The mask's shape with the four axes of the scores.
  Shape maskShape() const;
  // It refuses lengths that the tensors cannot hold.
  std::vector<Sequence> sequences() const;

  const Call& call;
  Text layout, out_layout;
  int64_t heads, key_heads;
  bool packed, paged;
  Sizes query, key, value;
  // One query a sequence, in a plain layout. CANN then ignores the sparse mode, the band and the
  // queries' lengths.
  bool decodes;
  Sparsity sparsity;

 private:
  Sizes sizes(const Layout& x, Text in_layout, int64_t count) const;
  int64_t length(Name name, int64_t index, int64_t batch, int64_t otherwise) const;

  std::span<const Name> names_;
};

// Without `reads_lengths`, it is the query for the largest workspace that any lengths need.
void check(const Request& request, bool reads_lengths);
void attend(const Request& request, const Frame& frame);

}  // namespace emulator::infer
