#include "opapi/operators/infer_call.h"

namespace emulator::infer {

Request::Request(const Call& call, std::span<const Name> names) : call(call), names_(names) {
  const Text both = argument(kLayout).string;
  constexpr Text kLayouts[] = {"BSH",      "BSND",      "BNSD",      "TND",      "NTD",
                               "NTD_TND",  "TND_NTD",   "BNSD_BSND", "BSH_BNSD", "BSND_BNSD",
                               "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"};
  require(both != "NSD", kInternal, "layout NSD is not emulated");
  require(std::ranges::count(kLayouts, both), byTiling(call), "there is no layout ", both);
  layout = both.substr(0, both.find('_')), out_layout = both.substr(both.find('_') + 1);
  heads = integer(kHeads), key_heads = integer(kKeyHeads) ? integer(kKeyHeads) : heads;
  require(heads > 0 && key_heads > 0 && heads % key_heads == 0, byTiling(call),
          "the key's heads must divide the query's");
  require(argument(kKey).tensors.size() == 1 && argument(kValue).tensors.size() == 1, kInternal,
          "a list of keys, with a tensor for each sequence, is not emulated");
  packed = layout == "TND" || layout == "NTD", paged = tensor(kTable);
  query = asQuery(*tensor(kQuery), layout);
  key = asKey(*tensor(kKey)), value = asKey(*tensor(kValue));
  decodes = takes(kTable) && !packed && layout == both && query.positions == 1 &&
            query.head == value.head && !tensor(kQueryRope);
  sparsity = {decodes ? int64_t{kWholeMask} : integer(kMode), integer(kBefore), integer(kAfter)};
}

const Argument& Request::argument(Name name) const {
  static const Argument absent{.present = false};
  return takes(name) ? call.arguments[position(name)] : absent;
}

const Layout* Request::tensor(Name name) const {
  for (size_t i = 0; i < names_.size(); ++i) {
    if (names_[i] != name || !call.arguments[i].present) continue;
    if (!call.op->parameters[i].optional || call.tensor(i).numel() > 0) return &call.tensor(i);
  }
  return nullptr;
}

Sizes Request::sizes(const Layout& x, Text in_layout, int64_t count) const {
  require(x.rank() == std::ssize(in_layout), byTiling(call), x.shape, " is not in layout ",
          in_layout);
  Sizes found;
  for (size_t i = 0; i < in_layout.size(); ++i) {
    const char axis = in_layout[i];
    const int64_t size = x.shape[i];
    if (axis == 'B') found.batch = size;
    if (axis == 'N') found.heads = size;
    if (axis == 'S' || axis == 'T') found.positions = size;
    if (axis == 'D') found.head = size;
    if (axis == 'H' && size % count == 0) found.heads = count, found.head = size / count;
  }
  require(found.heads == count, byTiling(call), x.shape, " in layout ", in_layout,
          " does not have ", count, " heads");
  return found;
}

Sizes Request::asQuery(const Layout& x, Text in_layout) const { return sizes(x, in_layout, heads); }

// A cache's batch is its blocks. With five axes, each head is cut into pieces of 32 bytes.
Sizes Request::asKey(const Layout& x) const {
  if (!paged) return sizes(x, layout, key_heads);
  if (x.rank() != 5) return sizes(x, x.rank() == 3 ? "BSH" : "BNSD", key_heads);
  const Shape& shape = x.shape;
  require(shape[4] * itemSize(x.dtype) == 32, byTiling(call), "the last axis of the cache ", shape,
          " must be 32 bytes");
  return sizes({.shape = {shape[0], shape[1], shape[3], shape[2] * shape[4]}}, "BNSD", key_heads);
}

// Where sequences have one query, a matrix has a row for each of them.
Shape Request::maskShape() const {
  Shape shape = tensor(kMask)->shape;
  const bool by_sequence = takes(kTable) && query.positions == 1 && sparsity.mode <= kWholeMask;
  if (shape.size() == 2) shape.insert(shape.begin() + by_sequence, 1);
  if (shape.size() == 3) shape.insert(shape.begin() + 1, 1);
  return shape;
}

// A single length serves every sequence.
int64_t Request::length(Name name, int64_t index, int64_t batch, int64_t otherwise) const {
  const auto& given = argument(name).integers;
  if (given.empty()) return otherwise;
  require(given.size() == 1 || std::ssize(given) >= batch, byTiling(call), "there are ",
          given.size(), " lengths for ", batch, " sequences");
  return given[given.size() == 1 ? 0 : index];
}

std::vector<Sequence> Request::sequences() const {
  const int64_t batch = packed ? argument(kQueryLengths).integers.size() : query.batch;
  const bool keys_packed = packed && !paged;
  const int64_t room = paged ? tensor(kTable)->shape[1] * key.positions : key.positions;
  require(!keys_packed || std::ssize(argument(kKeyLengths).integers) == batch, byTiling(call),
          "queries and keys differ in their number of sequences");
  require(!paged || tensor(kTable)->shape[0] >= batch, byTiling(call),
          "the block table must have a row for each of ", batch, " sequences");
  std::vector<Sequence> found;
  int64_t row = 0, column = 0;
  for (int64_t i = 0; i < batch; ++i) {
    const int64_t row_end = decodes ? 1 : length(kQueryLengths, i, batch, query.positions);
    const int64_t column_end = length(kKeyLengths, i, batch, room);
    require(row <= row_end && row_end <= query.positions, byTiling(call),
            "the queries of sequence ", i, " cannot end at ", row_end);
    require(column <= column_end && column_end <= room, byTiling(call), "the keys of sequence ", i,
            " cannot end at ", column_end);
    found.push_back({packed ? 0 : i, row, row_end - row, column, column_end - column});
    if (packed) row = row_end;
    if (keys_packed) column = column_end;
  }
  return found;
}

}  // namespace emulator::infer
