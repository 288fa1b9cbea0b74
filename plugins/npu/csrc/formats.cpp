// Ascend's storage formats: their shapes in memory, and moving data into and out of them.
#include <algorithm>

#include "cann.h"
#include "errors.h"
#include "kernel.h"

namespace npu {
namespace {

using enum acl::Format;

constexpr int64_t kBlock = 16;
constexpr Dtypes kBlockable = kCoreFloats | kBool | kU8 | kI8 | kI16 | kI32 | only(DH_UINT32);

const auto NpuFormatCast =
    aclnn<In, Out>("NpuFormatCast", kCoreFloats | kU8 | kI8 | kI32 | only(DH_UINT32), 6);

int64_t blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }

// Every blocked format cuts one axis into blocks, and makes the position in a block the last axis
// of the storage. Seen as [outer, cut, depth, plane], the tensor is then one strided view of it.
struct Blocking {
  int64_t block;
  Dims sizes;
  Dims base_strides;
  Dims packed_strides;  // for the cut axis, from one block to the next
  std::vector<int64_t> storage_sizes;
};

// Ranks below 4 count as [1, C, 1, 1], [1, C, H, 1] and [1, C, H, W].
Dims as_nchw(std::span<const int64_t> sizes) {
  decline_if(sizes.size() > 4, "it holds at most 4 dimensions");
  Dims padded = sizes;
  if (padded.size() < 4) padded.insert(0, 1);
  while (padded.size() < 4) padded.push_back(1);
  return padded;
}

Dims as_ncdhw(std::span<const int64_t> sizes) {
  decline_if(sizes.size() != 5, "it holds exactly 5 dimensions");
  return sizes;
}

Blocking block_matrices(std::span<const int64_t> sizes, dh_dtype dtype) {
  std::vector<int64_t> shape(sizes.begin(), sizes.end());
  shape.resize(std::max<size_t>(shape.size(), 2), 1);
  int64_t rows = shape.end()[-2], columns = shape.back(), batch = 1;
  shape.resize(shape.size() - 2);
  for (int64_t size : shape) batch *= size;

  int64_t block = facts(dtype).size == 1 ? 2 * kBlock : kBlock;
  int64_t strip = blocks(rows, kBlock) * kBlock * block;
  shape.insert(shape.end(), {blocks(columns, block), blocks(rows, kBlock), kBlock, block});
  return {block,
          {batch, columns, 1, rows},
          {rows * columns, 1, rows * columns, columns},
          {blocks(columns, block) * strip, strip, strip, block},
          shape};
}

Blocking block_channels(acl::Format format, std::span<const int64_t> sizes) {
  bool has_depth = format == kNdc1hwc0 || format == kFractalZ3d;
  Dims shape = has_depth ? as_ncdhw(sizes) : as_nchw(sizes);
  int64_t n = shape[0], c1 = blocks(shape[1], kBlock), depth = has_depth ? shape[2] : 1;
  int64_t plane = shape[-2] * shape[-1];
  Dims logical{n, shape[1], depth, plane};
  Blocking result{kBlock, logical, contiguous_strides(logical)};
  if (format == kFractalZ || format == kFractalZ3d) {
    int64_t position = blocks(n, kBlock) * kBlock * kBlock;
    result.packed_strides = {kBlock, plane * position, c1 * plane * position, position};
    result.storage_sizes = {depth * c1 * plane, blocks(n, kBlock), kBlock, kBlock};
  } else {
    int64_t slice = c1 * plane * kBlock;
    result.packed_strides = {depth * slice, plane * kBlock, slice, kBlock};
    result.storage_sizes = {n, c1, shape[-2], shape[-1], kBlock};
    if (has_depth) result.storage_sizes.insert(result.storage_sizes.begin() + 1, depth);
  }
  return result;
}

Blocking blocking(const dh_packing& packing) {
  if (!(only(packing.dtype) & kBlockable)) {
    stop(DH_DECLINED, "it does not hold %s", facts(packing.dtype).name);
  }
  std::span sizes(packing.sizes, packing.rank);
  decline_if(sizes.size() > kMaxRank, "it holds at most 8 dimensions");
  auto format = acl::Format(packing.format);
  return format == kFractalNz ? block_matrices(sizes, packing.dtype)
                              : block_channels(format, sizes);
}

void set_storage_sizes(dh_packing& packing, std::span<const int64_t> sizes, bool plain) {
  packing.storage_rank = sizes.size();
  std::copy(sizes.begin(), sizes.end(), packing.storage_sizes);
  packing.plain = plain;
}

dh_status lay_out(void*, dh_packing* packing) {
  return guarded([&] {
    std::span<const int64_t> sizes(packing->sizes, packing->rank);
    switch (acl::Format(packing->format)) {
      case kNd:
        return set_storage_sizes(*packing, sizes, true);
      case kNchw:
        if (sizes.size() > 4) return set_storage_sizes(*packing, sizes, true);
        return set_storage_sizes(*packing, as_nchw(sizes), true);
      case kNhwc:
        decline_if(sizes.size() != 4, "it holds exactly 4 dimensions");
        return set_storage_sizes(*packing, sizes, true);
      case kNcdhw:
        return set_storage_sizes(*packing, as_ncdhw(sizes), true);
      case kNc1hwc0:
      case kFractalZ:
      case kFractalNz:
      case kNdc1hwc0:
      case kFractalZ3d:
        return set_storage_sizes(*packing, blocking(*packing).storage_sizes, false);
      default:
        stop(DH_FAILED, "%d is not an Ascend format", packing->format);
    }
  });
}

// Whether aclnnNpuFormatCast has the pair, and blocks this dtype as we do. It has to be known
// beforehand: phase one does not always refuse a pair that it lacks.
bool cann_casts(const dh_packing& packing) {
  int item_size = facts(packing.dtype).size;
  bool recent = cann_release() >= Release{9, 1};
  if (!(only(packing.dtype) & NpuFormatCast->dtypes) || (item_size == 4 && !recent)) return false;
  switch (acl::Format(packing.format)) {
    case kFractalNz:
      return packing.rank >= 2 && packing.rank <= NpuFormatCast->max_rank;
    case kNc1hwc0:
    case kFractalZ:
      return recent && packing.rank == 4 && item_size > 1;
    default:
      return item_size > 1;
  }
}

void repack_by_cast(Plan& plan, const Tensor& self) {
  Tensor from = self, to = plan.out();
  const dh_packing& packing = from.packing ? *from.packing : *to.packing;
  decline_if(!cann_casts(packing), "CANN has no cast for this format, rank and dtype");
  if (acl::Format(packing.format) == kFractalNz) (from.packing ? to : from).format = kNd;
  plan.call(NpuFormatCast, {from, to});
}

void repack_by_copies(Plan& plan, const Tensor& self) {
  bool packs = !self.packing;
  Tensor base = packs ? self : plan.out(), packed = packs ? plan.out() : self;
  const auto [block, sizes, base_strides, packed_strides, storage_sizes] =
      blocking(*packed.packing);
  packed.packing = nullptr;
  // CANN does not fill uint32.
  if (base.dtype == DH_UINT32) base.dtype = packed.dtype = DH_INT32;

  int64_t storage_size = 1;
  for (int64_t size : storage_sizes) storage_size *= size;
  if (packs && storage_size != sizes.product()) plan.fill(packed.reshaped({storage_size}), 0);

  // The cut axis becomes two: the blocks, and last the position in a block.
  base.sizes = packed.sizes = {sizes[0], blocks(sizes[1], block), sizes[2], sizes[3], block};
  base.strides = base_strides;
  base.strides[1] *= block;
  base.strides.push_back(base_strides[1]);
  packed.strides = packed_strides;
  packed.strides.push_back(1);

  auto move = [&](int64_t first_block, int64_t block_count, int64_t width) {
    Tensor plain = base.narrowed(1, first_block, block_count).narrowed(4, 0, width);
    Tensor blocked = packed.narrowed(1, first_block, block_count).narrowed(4, 0, width);
    packs ? plan.copy(blocked, plain) : plan.copy(plain, blocked);
  };
  move(0, sizes[1] / block, block);
  move(sizes[1] / block, 1, sizes[1] % block);
}

const Kernels kernels{
    {"devicehub::repack", "self", DH_TAKES_FORMATS, repack_by_cast},
    {"devicehub::repack", "self", DH_TAKES_FORMATS, repack_by_copies},
};

}  // namespace

NPU_EXPORT const dh_storage_api devicehub_npu_storage = {
    .table = {sizeof(dh_storage_api), DH_ABI_VERSION, nullptr, message},
    .lay_out = lay_out,
};

}  // namespace npu
