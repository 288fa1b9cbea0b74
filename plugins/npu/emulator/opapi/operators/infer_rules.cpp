// What an A2 refuses of inference attention. CANN has several kernels for it, and chooses by the
// arguments. Each kernel has limits of its own.
#include "opapi/operators/infer_call.h"

namespace emulator::infer {
namespace {

template <class T>
bool among(T item, std::initializer_list<std::type_identity_t<T>> items) {
  return std::ranges::count(items, item);
}

class Check {
 public:
  explicit Check(const Request& request) : r_(request) {}

  void run(bool reads_lengths) {
    refuseUnemulated();
    checkTensors();
    if (r_.tensor(kQuery)->numel() == 0 || r_.tensor(kKey)->numel() == 0) return;
    checkPages();
    checkRope();
    if (quantized_) {
      checkInt8Cache();
    } else if (!r_.takes(kLse)) {
      checkOlderOperators();
    } else if (!servedByPackedKernel()) {
      checkHeadSizes();
    }
    checkMode();
    checkSinks();
    if (reads_lengths) checkAgainstLengths();
  }

 private:
  template <class... Pieces>
  void need(bool holds, const Pieces&... problem) const {
    require(holds, byTiling(r_.call), problem...);
  }
  bool hasLayout(std::initializer_list<Text> layouts) const { return among(layouts_, layouts); }
  bool inPieces() const { return r_.tensor(kKey)->rank() == 5; }

  void refuseUnemulated() const {
    constexpr std::pair<Name, const char*> kUnemulated[] = {{kInt8Query, "a quantized query"},
                                                            {kInt8Output, "a quantized output"},
                                                            {kInt8Rope, "a quantized keyRope"},
                                                            {kLeftPadding, "left padding"},
                                                            {kPrefix, "a shared prefix"}};
    for (const auto& [name, what] : kUnemulated)
      require(!r_.tensor(name), kInternal, what, " is not emulated");
    require(dtype_ != kInt8, kInternal, "an int8 query is not emulated");
    require(r_.tensor(kKey)->dtype != kInt32, kInternal, "an int4 cache is not emulated");
    require(r_.sparsity.mode != 9, kInternal, "a tree mask is not emulated");
    require(!r_.packed || !r_.tensor(kBias), kInternal, "a bias in layout ", layouts_,
            " is not emulated");
  }

  void checkTensors() const {
    const DataType of_key = r_.tensor(kKey)->dtype;
    need((of_key == dtype_ || (quantized_ && r_.takes(kTable))) &&
             r_.tensor(kValue)->dtype == of_key && r_.tensor(kOut)->dtype == dtype_,
         "query, key, value and output differ in dtype");
    need(quantized_ == (r_.tensor(kScales) || r_.tensor(kKeyScale)),
         "an int8 cache, and no other, comes with scales");
    need(r_.key.head == head_ && r_.value.head <= head_ && head_ <= 512,
         "the heads of query and key must have one size, of at most 512, and the value's no more");
    need(r_.key.batch == r_.value.batch && r_.key.positions == r_.value.positions,
         "key and value differ in more than the size of a head");
    need(r_.paged || r_.key.batch == r_.query.batch, "query and key differ in batch size");
    need(among(r_.integer(kPrecision), {0, 1, 2, 3}), "innerPrecise must be 0 to 3");
    Sizes attended = r_.query;
    if (r_.value.head) attended.head = r_.value.head;
    need(r_.asQuery(*r_.tensor(kOut), r_.out_layout) == attended, "the output has the wrong shape");
    need(!r_.packed || !r_.argument(kQueryLengths).integers.empty(), "layout ", layouts_,
         " needs the ends of the queries");
    need(!(r_.packed || r_.paged) || !r_.argument(kKeyLengths).integers.empty(),
         "the lengths of the keys are missing");
    if (!r_.integer(kWantsLse)) return;
    const Shape due = r_.packed ? Shape{attended.positions, r_.heads, 1}
                                : Shape{attended.batch, r_.heads, attended.positions, 1};
    const Argument& given = r_.argument(kLse);
    const Layout* lse = given.present ? &r_.call.tensors[given.tensors[0]] : nullptr;
    need(lse && lse->shape == due && lse->dtype == kFloat, "softmaxLse must be FLOAT ", due);
  }

  void checkPages() const {
    if (!r_.paged) return;
    const int64_t size = r_.integer(kBlockSize), unit = quantized_ ? 32 : 16;
    const int64_t most = r_.takes(kLse) && !quantized_ ? 1024 : 512;
    need(r_.tensor(kTable)->rank() == 2, "the block table must be a matrix");
    need(r_.tensor(kKey)->rank() == r_.tensor(kValue)->rank(), "the caches differ in rank");
    need(size == r_.key.positions, "the cache's blocks do not have ", size, " tokens");
    need(size % unit == 0 && size <= most, "a block must be a multiple of ", unit,
         " tokens, and at most ", most);
  }

  void checkRope() const {
    const Layout *of_query = r_.tensor(kQueryRope), *of_key = r_.tensor(kKeyRope);
    if (!of_query && !of_key) return;
    need(of_query && of_key && of_query->dtype == dtype_ && of_key->dtype == dtype_ && !quantized_,
         "queryRope and keyRope come together, in the dtype of query and key");
    Sizes query = r_.query, key = r_.key;
    query.head = key.head = 64;
    need(r_.asQuery(*of_query, r_.layout) == query && r_.asKey(*of_key) == key &&
             of_key->rank() == r_.tensor(kKey)->rank(),
         "queryRope and keyRope must be as query and key, with heads of size 64");
  }

  // The one kernel that takes any head size in layout TND.
  bool servedByPackedKernel() const {
    const int64_t mode = r_.sparsity.mode, precision = r_.integer(kPrecision);
    const bool masked = mode == kDefault && r_.tensor(kMask);
    const bool suits_heads = r_.heads == r_.key_heads
                                 ? !(dtype_ == kBFloat16 && precision == 1) && !masked
                                 : precision == 0;
    const bool suits_pages =
        !r_.paged || (r_.key.positions <= 512 && !(inPieces() && among(head_, {64, 128})));
    const bool sinks_elsewhere = r_.tensor(kSinks) && head_ == 64 && dtype_ == kBFloat16;
    return layouts_ == "TND" && !r_.tensor(kQueryRope) && head_ == r_.value.head && head_ <= 256 &&
           among(mode, {kDefault, kCausalFromEnd, kBand}) && suits_heads && suits_pages &&
           !sinks_elsewhere && !quantized_;
  }

  void checkHeadSizes() const {
    const bool rope = r_.tensor(kQueryRope), same = head_ == r_.value.head;
    const bool turned = r_.out_layout == "NBSD" || layouts_ == "TND_NTD";
    need(!r_.tensor(kBias) || (same && !rope && hasLayout({"BSH", "BSND", "BNSD", "BNSD_BSND"})),
         "a bias does not suit these heads in layout ", layouts_);
    if (rope && same && head_ == 512) {
      need(turned || hasLayout({"BSH", "BSND", "BNSD", "TND"}), "heads of size 512 have no layout ",
           layouts_);
      need(r_.key_heads == 1, "with heads of size 512, the key must have a single one");
      return need(among(r_.sparsity.mode, {kDefault, kCausalFromEnd, kBand}),
                  "heads of size 512 have only sparse modes 0, 3 and 4");
    }
    bool fits = among(head_, {64, 128});
    if (rope || !same) {
      fits = r_.value.head == 128 && head_ == (rope ? 128 : 192);
    } else if (layouts_ == "TND" && !inPieces()) {
      fits |= head_ == 192;
    } else if (hasLayout({"BSH", "BSND", "BNSD", "BNSD_BSND"}) && !inPieces()) {
      fits = r_.decodes || head_ % 16 == 0;
    }
    need(fits && !turned, "no kernel takes heads of size ", head_, " and ", r_.value.head,
         " with these options in layout ", layouts_);
  }

  // PromptFlashAttention and IncreFlashAttention.
  void checkOlderOperators() const {
    if (r_.takes(kTable)) {
      need(r_.decodes, "it takes one query a sequence, in layout BSH, BSND or BNSD");
      need(!r_.paged || r_.tensor(kKey)->rank() == 3 || (layouts_ == "BNSD" && !inPieces()),
           "this cache does not suit layout ", layouts_);
      return;
    }
    need(hasLayout({"BSH", "BSND", "BNSD", "BNSD_BSND", "TND"}), "it has no layout ", layouts_);
    need(r_.packed ? dtype_ == kBFloat16 && among(head_, {128, 192}) &&
                         among(r_.value.head, {128, 192}) &&
                         among(r_.sparsity.mode, {kDefault, kCausalFromEnd})
                   : head_ == r_.value.head,
         "it does not take these heads or options in layout ", layouts_);
  }

  void checkInt8Cache() const {
    need(hasLayout({"BSH", "BSND", "BNSD"}) || (layouts_ == "BNSD_BSND" && r_.takes(kLse)),
         "an int8 cache has no layout ", layouts_);
    need(head_ == r_.value.head && head_ % 32 == 0, "int8 heads must be a multiple of 32");
    const bool apart = r_.tensor(kKeyScale), few = dtype_ == kBFloat16 && r_.query.positions <= 16;
    if (inPieces()) {
      need(apart && few && head_ == 128 && among(r_.key.positions, {128, 512}) &&
               r_.integer(kPrecision) == 1 && !r_.tensor(kKeyOffset) && !r_.tensor(kBias),
           "an int8 cache of five axes takes up to 16 bfloat16 queries with heads of size 128, "
           "blocks of 128 or 512, innerPrecise 1, and separate scales without offsets");
    } else if (!r_.decodes) {
      need(r_.takes(kLse) && !r_.paged && (apart ? few : dtype_ == kFloat16),
           "several queries a sequence cannot attend to this int8 cache");
    }
    if (!apart) return checkScale(kScales, kOffsets, r_.decodes ? r_.integer(kScalesMode) : 0, 2);
    const int64_t of_key = r_.integer(kKeyScaleMode), of_value = r_.integer(kValueScaleMode);
    need(r_.tensor(kValueScale) && !r_.tensor(kKeyOffset) == !r_.tensor(kValueOffset) &&
             (of_key == of_value || (of_key == 0 && of_value == 1 && r_.decodes)),
         "key and value must be quantized alike");
    checkScale(kKeyScale, kKeyOffset, of_key, 1),
        checkScale(kValueScale, kValueOffset, of_value, 1);
  }

  void checkScale(Name name, Name of_offset, int64_t mode, int64_t count) const {
    require(mode == 0 || mode == 1, kInternal, "antiquant mode ", mode, " is not emulated");
    const Layout &scale = *r_.tensor(name), *offset = r_.tensor(of_offset);
    need(!offset || (offset->shape == scale.shape && offset->dtype == scale.dtype),
         "an offset must have the shape and dtype of its scale");
    if (mode == 0) {
      return need(
          scale.dtype == dtype_ && among(scale.numel(), {count, count * r_.key_heads * head_}),
          "a scale must have the query's dtype, and be single or by channel");
    }
    const int64_t room = r_.key.positions * (r_.paged ? r_.tensor(kTable)->shape[1] : 1);
    need(scale.dtype == kFloat && scale.rank() >= 2 && scale.shape.back() >= room &&
             scale.numel() == count * r_.query.batch * scale.shape.back(),
         "a scale by token must be FLOAT, with ", room, " entries for each sequence");
  }

  void checkMode() const {
    const auto [mode, before, after] = r_.sparsity;
    const Layout* mask = r_.tensor(kMask);
    if (r_.decodes) return;
    need(kDefault <= mode && mode <= kBand, "there is no sparse mode ", mode);
    need(mask || mode == kDefault, "sparse mode ", mode, " needs a mask");
    if (!mask) return;
    need(!among(mode, {kDefault, kBand}) || before >= -after,
         "the band leaves no key to attend to");
    if (mode < kCausalFromStart) {
      return need(r_.takes(kLse) ? !servedByPackedKernel() : !r_.packed,
                  "here a mask needs sparse mode 3 or 4");
    }
    need(among(mask->rank(), {2, 3, 4}) && mask->numel() == kCompressedMask * kCompressedMask &&
             mask->shape.back() == kCompressedMask && mask->shape.end()[-2] == kCompressedMask,
         "sparse mode ", mode, " takes a mask of 2048 by 2048, not ", mask->shape);
  }

  void checkSinks() const {
    const Layout* sinks = r_.tensor(kSinks);
    if (!sinks) return;
    require(!quantized_, kInternal, "sinks with an int8 cache are not emulated");
    need(sinks->shape == Shape{r_.heads}, "there must be a sink for each head");
    need(servedByPackedKernel() ? sinks->dtype == dtype_ && r_.integer(kPrecision) == 0
                                : sinks->dtype == kBFloat16,
         "these sinks do not suit the query's dtype, or innerPrecise");
  }

  // A bias or a whole mask may be larger than the scores.
  void checkAgainstLengths() const {
    const std::vector<Sequence> sequences = r_.sequences();
    const int64_t batch = sequences.size();
    int64_t rows = r_.packed ? 0 : r_.query.positions;
    int64_t columns = r_.packed || r_.paged ? 0 : r_.key.positions;
    for (const Sequence& sequence : sequences)
      rows = std::max(rows, sequence.rows), columns = std::max(columns, sequence.columns);
    if (r_.paged) columns = (columns + r_.key.positions - 1) / r_.key.positions * r_.key.positions;
    const auto covers = [&](const Shape& shape, int64_t heads) {
      return shape.size() == 4 && among(shape[0], {1, batch}) && shape[1] == heads &&
             shape[2] >= rows && shape[3] >= columns;
    };
    const Shape scores{batch, r_.heads, rows, columns};
    if (const Layout* bias = r_.tensor(kBias)) {
      need(bias->dtype == dtype_ && covers(bias->shape, r_.heads), "a bias of shape ", bias->shape,
           " does not suit scores of shape ", scores, " in the query's dtype");
    }
    const Layout* mask = r_.tensor(kMask);
    if (!mask || r_.sparsity.mode >= kCausalFromStart) return;
    const bool plain = hasLayout({"BSH", "BSND", "BNSD", "BNSD_BSND"}) && !r_.tensor(kQueryRope) &&
                       head_ == r_.value.head;
    const bool by_sequence = r_.takes(kTable) && rows == 1;
    need(covers(r_.maskShape(), 1) &&
             (mask->rank() > 2 || (plain && (!by_sequence || mask->shape[0] == batch))),
         "a mask of shape ", mask->shape, " does not suit scores of shape ", scores);
  }

  const Request& r_;
  const Text layouts_ = r_.argument(kLayout).string;
  const DataType dtype_ = r_.tensor(kQuery)->dtype;
  const bool quantized_ = r_.tensor(kKey)->dtype == kInt8;
  const int64_t head_ = r_.query.head;
};

}  // namespace

void check(const Request& request, bool reads_lengths) { Check(request).run(reads_lengths); }

}  // namespace emulator::infer
