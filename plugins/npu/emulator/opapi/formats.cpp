#include "opapi/formats.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "nnopbase/executor.h"
#include "opapi/kernel.h"
#include "opapi/transpose.h"

namespace emulator {
namespace {

constexpr int64_t kRows = 16;

int64_t blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }

struct Blocking {
  // The logical shape at the format's own rank, and that shape with its padding.
  Shape logical, padded;
  Shape storage;
  // The storage's axes taken apart, and the order of them that spells the padded tensor.
  Shape axes, order;
};

Blocking blocking(Format format, Shape s, int64_t c0) {
  if (format == kFractalNZ) {
    s.resize(std::max<size_t>(s.size(), 2), 1);
    const int64_t m = s.end()[-2], n = s.back(), m1 = blocks(m, kRows), n1 = blocks(n, c0);
    Shape storage(s.begin(), s.end() - 2);
    const int64_t batch = product(storage);
    storage.insert(storage.end(), {n1, m1, kRows, c0});
    return {{batch, m, n},
            {batch, m1 * kRows, n1 * c0},
            storage,
            {batch, n1, m1 * kRows, c0},
            {0, 2, 1, 3}};
  }
  const bool planar = format == kNC1HWC0 || format == kFractalZ;
  require(planar ? s.size() <= 4 : s.size() == 5, kRefused, nameOf(format), " cannot hold ", s);
  if (planar) {
    if (s.size() < 4) s.insert(s.begin(), 1);
    s.resize(4, 1);
    s.insert(s.begin() + 2, 1);
  }
  const int64_t n = s[0], c1 = blocks(s[1], c0), d = s[2], h = s[3], w = s[4];
  if (format == kNC1HWC0 || format == kNDC1HWC0) {
    const Shape axes{n, d, c1, h, w, c0};
    return {
        s, {n, c1 * c0, d, h, w}, planar ? Shape{n, c1, h, w, c0} : axes, axes, {0, 2, 5, 1, 3, 4}};
  }
  const int64_t n1 = blocks(n, kRows);
  return {s,
          {n1 * kRows, c1 * c0, d, h, w},
          {d * c1 * h * w, n1, kRows, c0},
          {d, c1, h, w, n1 * kRows, c0},
          {4, 1, 5, 0, 2, 3}};
}

// The axes of a tensor in a base format, in the order in which private formats name them.
Shape channelsFirst(Format format, int64_t rank) {
  if (format == kNHWC && rank == 4) return {0, 3, 1, 2};
  if (format == kHWCN && rank == 4) return {3, 2, 0, 1};
  if (format == kNDHWC && rank == 5) return {0, 4, 1, 2, 3};
  Shape order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

enum class Direction { kPack, kUnpack };

// `stored` is `padded` with its axes taken apart.
void moveBlocks(Direction direction, const Tensor& padded, const Tensor& stored, Format format) {
  const bool packs = direction == Direction::kPack;
  const int64_t item = padded.element_size();
  if ((format != kNC1HWC0 && format != kNDC1HWC0) || !padded.is_contiguous() || item > 4) {
    packs ? stored.copy_(padded.reshape(stored.sizes()))
          : padded.view(stored.sizes()).copy_(stored);
    return;
  }
  const int64_t n = stored.size(0), c1 = stored.size(1), c0 = stored.size(2),
                depth = stored.size(3);
  const int64_t plane = stored.size(4) * stored.size(5);
  for (int64_t block = 0; block < n * c1; ++block) {
    for (int64_t d = 0; d < depth; ++d) {
      const int64_t position = (block / c1 * depth + d) * c1 + block % c1;
      const Matrix channels{
          static_cast<char*>(padded.data_ptr()) + (block * c0 * depth + d) * plane * item,
          depth * plane};
      const Matrix pixels{static_cast<char*>(stored.data_ptr()) + position * plane * c0 * item, c0};
      packs ? transpose(pixels, channels, c0, plane, item)
            : transpose(channels, pixels, plane, c0, item);
    }
  }
}

// When unpacking, `logical` must be contiguous.
void transfer(Direction direction, const Tensor& logical, Stored packed) {
  const Layout& layout = packed.layout;
  if (logical.numel() == 0) return;
  const int64_t c0 = layout.storage_shape.empty() ? kRows : layout.storage_shape.back();
  const Blocking plan = blocking(layout.format, logical.sizes().vec(), c0);
  require(plan.storage == layout.storage_shape, kRefused, logical.sizes().vec(), " in format ",
          nameOf(layout.format), " has storage ", plan.storage, ", not ", layout.storage_shape);
  const Layout flat{.shape = {product(plan.storage)}, .strides = {1}, .dtype = layout.dtype};
  const Tensor stored = alias({flat, packed.memory}).view(plan.axes).permute(plan.order);
  const Tensor plain = logical.reshape(plan.logical);
  const bool pads = plan.padded != plan.logical;
  const Tensor padded = pads ? at::zeros(plan.padded, logical.options()) : plain;
  const Tensor inner = pads ? padded.as_strided(plan.logical, padded.strides()) : plain;
  if (pads && direction == Direction::kPack) inner.copy_(plain);
  moveBlocks(direction, padded, stored, layout.format);
  if (pads && direction == Direction::kUnpack) plain.copy_(inner);
}

void convert(RawIn source, RawOut target) {
  const auto plain = [](Stored stored) {
    return alias(stored).permute(channelsFirst(stored.layout.format, stored.layout.rank()));
  };
  const bool packs = isPrivate(target.layout.format), unpacks = isPrivate(source.layout.format);
  require(source.layout.dtype == target.layout.dtype, kRefused, "the dtypes differ");
  if (packs) return transfer(Direction::kPack, unpacks ? unpack(source) : plain(source), target);
  if (!unpacks) return void(alias(target).copy_(alias(source)));
  const Tensor logical = plain(target), dense = logical.contiguous();
  transfer(Direction::kUnpack, dense, source);
  if (!dense.is_same(logical)) logical.copy_(dense);
}

bool castExists(Format a, Format b) {
  constexpr std::tuple<Format, Format, Release> kPairs[] = {
      {kND, kFractalNZ, kCann85},    {kNCDHW, kNDC1HWC0, kCann85}, {kNCDHW, kFractalZ3D, kCann85},
      {kNCHW, kNC1HWC0, kCann91},    {kNHWC, kNC1HWC0, kCann91},   {kNCHW, kFractalZ, kCann91},
      {kHWCN, kFractalZ, kCann91},   {kNCL, kFractalNZ, kCann91},  {kNCHW, kFractalNZ, kCann91},
      {kNCDHW, kFractalNZ, kCann91}, {kNDHWC, kNDC1HWC0, kCann91}};
  return std::ranges::any_of(kPairs, [&](const auto& pair) {
    const auto [base, blocked, since] = pair;
    return since <= settings.cann &&
           (isPrivate(a) ? a == blocked && b == base : a == base && b == blocked);
  });
}

void checkCastSource(const Layout& source, Format to) {
  const Format blocked = isPrivate(to) ? to : source.format;
  const int64_t rank = source.rank();
  const bool fits = blocked == kFractalNZ
                        ? 2 <= rank && rank <= 6
                        : rank == (blocked == kNC1HWC0 || blocked == kFractalZ ? 4 : 5);
  require(fits && source.numel() > 0 && source.contiguous(), kRefused, "cannot cast ", source.shape,
          " with strides ", source.strides, " to or from ", nameOf(blocked));
}

void checkCast(const Call& call) {
  if (!castExists(call.tensors[0].format, call.tensors[1].format)) throw NoExecutor();
  checkCastSource(call.tensors[0], call.tensors[1].format);
  sameShape(call);
}

constexpr Dtypes kCastable = FLOATS | BYTES | I32 | U32;

}  // namespace

Tensor unpack(Stored stored) {
  const Layout& layout = stored.layout;
  // Of all views, only a transposed matrix can be told from its descriptor.
  Layout base = layout;
  const bool transposed = layout.rank() >= 2 && !layout.contiguous();
  if (transposed) {
    std::swap(base.shape.end()[-2], base.shape.back());
    std::swap(base.strides.end()[-2], base.strides.back());
  }
  require(base.contiguous() && base.offset == 0, kRefused, "a view of a tensor in format ",
          nameOf(layout.format), " cannot be read");
  const Tensor logical = at::empty(base.shape, scalarType(layout.dtype));
  transfer(Direction::kUnpack, logical, stored);
  return transposed ? logical.mT() : logical;
}

ACLNN(NpuFormatCast, moves({kCastable}).dense({0, 1}).packed({0, 1}).check(checkCast), convert);

ACL_API int aclnnNpuFormatCastCalculateSizeAndFormat(const TensorHandle* tensor, Format format,
                                                     DataType block_dtype, int64_t** shape,
                                                     uint64_t* rank, int* actual_format) {
  return api(__func__, [&] {
    const Layout& source = TensorHandle::get(tensor).layout;
    require(castExists(source.format, format), kRefused, "there is no cast from format ",
            source.format, " to ", format);
    require(kCastable & only(source.dtype), kRefused, nameOf(source.dtype), " cannot be cast");
    checkCastSource(source, format);
    const int64_t item = itemSize(block_dtype == kUndefinedType ? source.dtype : block_dtype);
    require(item > 0, kRefused, "data type ", block_dtype, " is not emulated");
    Shape storage;
    for (const int64_t axis : channelsFirst(source.format, source.rank()))
      storage.push_back(source.shape[axis]);
    if (isPrivate(format)) storage = blocking(format, storage, 32 / item).storage;
    pointee(actual_format) = format;
    pointee(rank) = storage.size();
    std::ranges::copy(storage, pointee(shape) = new int64_t[storage.size()]);
  });
}

// A copy between any two formats.
LEGACY(Identity, "", moves({ANY}).packed({0, 1}), kNpuFormatCastKernel);

void pack(const Tensor& logical, Stored stored) { transfer(Direction::kPack, logical, stored); }

}  // namespace emulator
