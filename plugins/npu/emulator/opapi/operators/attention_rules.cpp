#include "opapi/operators/attention_rules.h"

#include <algorithm>

#include "runtime/error.h"

namespace emulator {
namespace {

class AttentionCheck {
 public:
  explicit AttentionCheck(const Call& call) : call_(call) {}

  void run() {
    if (q_.numel() == 0 || k_.numel() == 0) return;
    checkHeads();
    packed_ ? readPackedLengths() : readLengths();
    checkBias();
    checkDropout();
    checkMask();
    if (tensor(kMask + backward_)) packed_ ? checkPackedBand() : checkBand();
    checkResults();
  }

 private:
  // Flash attention gives this status for whatever its tiling refuses.
  static constexpr Status kTiling = kNullPointer;
  static constexpr int64_t kLargestHead = 768, kMostSequences = 2048;
  // The gradient takes one more tensor before these.
  enum { kBias = 3, kDropout = 4, kMask = 6 };

  const Layout* tensor(size_t i) const {
    return call_.arguments[i].present ? &call_.tensor(i) : nullptr;
  }
  // The versions differ in their lists, so the numbers are counted from the layout's name.
  const Argument& fromName(int offset) const { return call_.arguments[name_ + offset]; }

  void checkHeads() {
    const bool merged = layout_ == "BSH" || layout_ == "SBH";
    require(packed_ ? layout_ == "TND" : merged || layout_ == "BSND" || layout_ == "BNSD", kRefused,
            "this operator has no layout ", layout_);
    for (const Layout* x : {&q_, &k_, &v_}) {
      require(x->rank() == std::ssize(layout_), kRefused, x->shape, " is not in layout ", layout_);
      require(x->dtype == q_.dtype, kRefused, "query, key and value differ in dtype");
    }
    require(heads_ > 0 && (merged ? q_.shape[2] % heads_ == 0 : size(q_, 'N') == heads_), kTiling,
            "the query does not have ", heads_, " heads");
    const int64_t head = q_.shape.back() / (merged ? heads_ : 1);
    const int64_t key_heads = merged ? k_.shape[2] / head : size(k_, 'N');
    require(k_.shape.back() == head * (merged ? key_heads : 1) &&
                v_.shape.back() <= k_.shape.back() && head <= kLargestHead,
            kRefused, "the heads of query and key must have one size, of at most ", kLargestHead,
            ", and those of the value no more");
    require(heads_ % key_heads == 0, kTiling, "the key's heads do not divide the query's");
    require(std::equal(k_.shape.begin(), k_.shape.end() - 1, v_.shape.begin()), kTiling,
            "key and value differ in more than the size of a head");
  }

  int64_t size(const Layout& x, char axis) const { return x.shape[layout_.find(axis)]; }

  void readLengths() {
    batch_ = size(q_, 'B'), rows_ = size(q_, 'S'), columns_ = size(k_, 'S');
    require(size(k_, 'B') == batch_, kTiling, "query and key differ in batch size");
    weights_ = batch_ * heads_ * rows_ * columns_;
  }

  void readPackedLengths() {
    const auto &query_ends = fromName(-7).integers, &key_ends = fromName(-6).integers;
    batch_ = query_ends.size();
    require(batch_ > 0 && std::ssize(key_ends) == batch_ && query_ends.back() <= q_.shape[0] &&
                key_ends.back() <= k_.shape[0],
            kTiling, "the sequences must end within the queries and the keys");
    // Not a refusal, since CANN makes none: with enough of them, its tiling overruns an array.
    require(batch_ <= kMostSequences, kNotEmulated, "there are more than ", kMostSequences,
            " sequences");
    for (int64_t i = 0; i < batch_; ++i) {
      const int64_t rows = query_ends[i] - (i ? query_ends[i - 1] : 0);
      const int64_t columns = key_ends[i] - (i ? key_ends[i - 1] : 0);
      sequences_.emplace_back(rows, columns);
      rows_ = std::max(rows_, rows), columns_ = std::max(columns_, columns);
      weights_ += heads_ * rows * columns;
    }
    require(rows_ > 0 && columns_ > 0, kTiling, "every sequence is empty");
  }

  void checkBias() const {
    const bool has_type = parameters_[name_ + 3].kind == Kind::kInt64;
    const int64_t type = has_type ? fromName(3).word.integer : 1;
    require(type == 0 || type == 1, kNotEmulated, "pseType ", type, " is not emulated");
    const Layout* bias = tensor(kBias + backward_);
    require(bias || type == 1, kTiling, "without a bias, pseType must be 1");
    if (!bias) return;
    require(bias->dtype == q_.dtype, kRefused, "the bias must have the query's dtype");
    const auto is = [&](int64_t batch, int64_t rows) {
      return bias->shape == Shape{batch, heads_, rows, columns_};
    };
    require(is(batch_, rows_) || is(1, rows_) || is(batch_, 1) || (is(1, 1) && !backward_), kTiling,
            "a bias of shape ", bias->shape, " does not suit scores of shape ", scores());
  }

  void checkDropout() const {
    const double keep = fromName(-4).word.real;
    require(keep > 0 && keep <= 1, kTiling, "keepProb must be above 0 and at most 1");
    const Layout* bits = tensor(kDropout + backward_);
    require(bits ? bits->numel() * 8 >= weights_ : keep == 1, kTiling,
            "the dropout mask must have a bit for each of ", weights_, " weights");
  }

  void checkMask() const {
    require(kDefault <= mode_ && mode_ <= kBand, kNotEmulated, "sparse mode ", mode_,
            " is not emulated");
    const Layout* mask = tensor(kMask + backward_);
    require(mask || mode_ == kDefault, kRefused, "sparse mode ", mode_, " needs a mask");
    if (!mask) return;
    const Shape& shape = mask->shape;
    if (mode_ >= kCausalFromStart) {
      require(shape == Shape(2, kCompressedMask), kTiling, "sparse mode ", mode_,
              " takes a mask of 2048 by 2048, not ", shape);
      return;
    }
    require(shape == Shape{rows_, columns_} || shape == Shape{1, 1, rows_, columns_} ||
                shape == Shape{batch_, 1, rows_, columns_} || shape == scores(),
            kTiling, "a mask of shape ", shape, " does not suit scores of shape ", scores());
  }

  void checkBand() const {
    if (mode_ != kDefault && mode_ != kBand) return;
    const int64_t shift = mode_ == kBand ? columns_ - rows_ : 0;
    require(-before_ <= after_ && shift - columns_ < before_ && -shift - rows_ < after_, kTiling,
            "the band leaves no key to attend to");
  }

  // Packed sequences may have no query whose band misses all keys.
  void checkPackedBand() const {
    for (const auto& [rows, columns] : sequences_) {
      const bool empty = rows == 0 || columns == 0;
      bool fits = true;
      if (mode_ == kCausalFromEnd) fits = rows <= columns;
      if (mode_ == kBand) fits = before_ >= 0 && (empty || rows - columns <= after_);
      if (mode_ == kDefault) fits = after_ >= 0 && (empty || rows - columns <= before_);
      require(fits, kTiling, "sparse mode ", mode_, " leaves some of ", rows, " queries none of ",
              columns, " keys");
    }
    if (mode_ != kDefault && mode_ != kBand) return;
    require(backward_ ? -before_ < after_ : -before_ <= after_, kTiling, "the band is too narrow");
  }

  void checkResults() const {
    Shape attended = q_.shape;
    attended.back() = q_.shape.back() * v_.shape.back() / k_.shape.back();
    const Shape stats =
        packed_ ? Shape{q_.shape[0], heads_, kCopies} : Shape{batch_, heads_, rows_, kCopies};
    const auto expect = [&](size_t i, const Shape& shape, DataType dtype) {
      const Layout* given = tensor(i);
      require(given && given->shape == shape && given->dtype == dtype, kTiling, "argument ", i,
              " must be ", nameOf(dtype), " ", shape);
    };
    size_t out = name_;
    while (parameters_[out].role != Role::kWritten) ++out;
    const size_t saved = backward_ ? 8 : out;
    expect(saved, stats, kFloat), expect(saved + 1, stats, kFloat);
    expect(saved + 3, attended, q_.dtype);
    if (!backward_) return;
    expect(3, attended, q_.dtype);
    for (size_t i = 0; i < 3; ++i) expect(out + i, call_.tensor(i).shape, q_.dtype);
    // The bias gets no gradient, but in 16 bits one is copied out all the same.
    if (const Layout* of_bias = tensor(out + 3); of_bias && of_bias->dtype != kFloat) {
      const Layout* bias = tensor(kBias + 1);
      expect(out + 3, bias ? bias->shape : Shape{0}, q_.dtype);
    }
  }

  Shape scores() const { return {batch_, heads_, rows_, columns_}; }

  const Call& call_;
  const std::span<const Parameter> parameters_ = call_.op->parameters;
  const int name_ =
      std::ranges::find(parameters_, Kind::kString, &Parameter::kind) - parameters_.begin();
  const bool backward_ = !parameters_[3].optional, packed_ = !parameters_[name_ - 6].optional;
  const Layout &q_ = call_.tensor(0), &k_ = call_.tensor(1), &v_ = call_.tensor(2);
  const std::string_view layout_ = fromName(0).string;
  const int64_t before_ = fromName(-3).word.integer, after_ = fromName(-2).word.integer,
                heads_ = fromName(-1).word.integer, mode_ = fromName(2).word.integer;
  // For packed sequences, the rows and columns are those of the longest.
  int64_t batch_ = 0, rows_ = 0, columns_ = 0, weights_ = 0;
  std::vector<std::pair<int64_t, int64_t>> sequences_;
};

}  // namespace

void suitsFlashAttention(const Call& call) { AttentionCheck(call).run(); }

}  // namespace emulator
