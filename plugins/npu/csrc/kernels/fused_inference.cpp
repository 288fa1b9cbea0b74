// Inference attention. What CANN refuses goes to the definition, which computes it or says what is
// wrong with it.
#include <algorithm>
#include <cmath>
#include <iterator>
#include <sstream>

#include "kernel.h"

namespace npu {
namespace {

constexpr Dtypes kHalves = kF16 | kBf16;
const Arg kAbsent;

template <Parameter... Middle>
auto fused_operator(const char* name) {
  return aclnn<In, AuxList, AuxList, Aux, Aux, Ints, Ints, Aux, Aux, Aux, Aux, Aux, Aux, Aux, Aux,
               Aux, Aux, Aux, Aux, Aux, Aux, Aux, Aux, Ints, Aux, Aux, Aux, Middle..., Out, AuxOut>(
             name, kHalves, 4)
      .generated()
      .not_repeatable();
}
const auto FusedV3 =
    fused_operator<Int, Double, Int, Int, Text, Int, Int, Int, Int, Int, Flag, Int, Int>(
        "FusedInferAttentionScoreV3");
const auto FusedV4 = fused_operator<Aux, Aux, Int, Double, Int, Int, Text, Int, Int, Int, Int, Int,
                                    Flag, Int, Int, Int>("FusedInferAttentionScoreV4");
const auto Prompt = aclnn<In, In, In, Aux, Aux, Ints, Ints, Aux, Aux, Aux, Aux, Aux, Int, Double,
                          Int, Int, Text, Int, Int, Int, Out>("PromptFlashAttentionV3", kHalves, 4);
const auto Incre =
    aclnn<In, AuxList, AuxList, Aux, Aux, Ints, Aux, Aux, Aux, Aux, Aux, Aux, Aux, Aux, Aux, Int,
          Double, Text, Int, Int, Int, Out>("IncreFlashAttentionV4", kHalves, 4)
        .generated()
        .not_repeatable();
const auto Update = aclnn<AuxList, InList, Int, Out, AuxOut>("AttentionUpdate", kCoreFloats, 2);

// Where one of torch_npu's operators has each argument. They name the same things differently.
class Form {
 public:
  explicit Form(const std::string& arguments) : arguments(arguments) {
    for (size_t index = 3; index < names_.size(); ++index) {
      if (!names_[index].empty()) unsupported.push_back(index);
    }
  }

  const std::string arguments;
  std::vector<int> unsupported;

 private:
  std::vector<std::string> names_ = [&] {
    std::istringstream words(arguments);
    return std::vector<std::string>(std::istream_iterator<std::string>(words), {});
  }();

  // -1 if it has none of these.
  int take(std::initializer_list<const char*> names) {
    const auto found = std::ranges::find_first_of(names_, names);
    if (found == names_.end()) return -1;
    found->clear();
    return found - names_.begin();
  }

 public:
  const int out = take({"out"}), lse = take({"lse"}), bias = take({"pse_shift"}),
            mask = take({"atten_mask"}), table = take({"block_table"}),
            key_lengths = take({"actual_seq_lengths_kv", "actual_seq_kvlen"}),
            lengths = take({"actual_seq_lengths", "actual_seq_qlen"}),
            query_rope = take({"query_rope"}), key_rope = take({"key_rope"}),
            sinks = take({"learnable_sink"}), scales = take({"antiquant_scale"}),
            offsets = take({"antiquant_offset"}), scales_mode = take({"antiquant_mode"}),
            key_scale = take({"key_antiquant_scale", "dequant_scale_key"}),
            key_offset = take({"key_antiquant_offset", "dequant_offset_key"}),
            key_mode = take({"key_antiquant_mode", "key_quant_mode"}),
            value_scale = take({"value_antiquant_scale", "dequant_scale_value"}),
            value_offset = take({"value_antiquant_offset", "dequant_offset_value"}),
            value_mode = take({"value_antiquant_mode", "value_quant_mode"}),
            heads = take({"num_heads", "num_query_heads"}),
            key_heads = take({"num_key_value_heads"}),
            scale = take({"scale", "softmax_scale", "scale_value"}), before = take({"pre_tokens"}),
            after = take({"next_tokens"}), layout = take({"input_layout"}),
            mode = take({"sparse_mode"}), precision = take({"inner_precise"}),
            block_size = take({"block_size"}),
            wants_lse = take({"softmax_lse_flag", "return_softmax_lse"});
};

class Attention {
 public:
  Attention(Plan& plan, const Form& form) : plan_(plan), f_(form) {
    for (int index : f_.unsupported) {
      const Value given = at(index);
      decline_if(!given.is_none() && !given.equals(0), "it lacks one of these options");
    }
    for (int index : {f_.scales_mode, f_.key_mode, f_.value_mode})
      decline_if(at(index).integer() > 1, "it scales an int8 cache only by channel or by token");
    decline_if(at(f_.mode).integer() == 9, "it has no tree masks");
    decline_if(packed_ && at(f_.bias).is_tensor(), "CANN would drop the mask for the bias");
    decline_if(key_.dtype != query_.dtype && !key_.is(kI8), "its cache is as the query, or int8");
    decline_if(f_.out >= 0 && at(f_.out).tensor().dtype != query_.dtype,
               "it does not quantize its output");
    decline_if(key_.is(kI8) && at(f_.sinks).is_tensor(), "it has no sinks for an int8 cache");
    decline_if(heads_ <= 0 || key_heads_ <= 0 || query_.rank() != std::ssize(layout_) ||
                   value_.rank() < 3 || layout_ == "NSD",
               "the heads or the layout do not suit the tensors");
  }

  // Into outputs of its own, unless the operator has them among its arguments.
  void fused() {
    const bool makes = f_.out < 0, v4 = f_.sinks >= 0, with_lse = at(f_.wants_lse).integer();
    const Tensor out = makes ? make_output() : at(f_.out).tensor();
    const Dims lse_sizes = !with_lse ? Dims{0} : sizes_in(packed_ ? "TND" : "BNSD", 1);
    const Tensor lse = makes ? plan_.make_output(DH_FLOAT32, lse_sizes) : at(f_.lse).tensor();
    std::vector<Arg> arguments{query_,
                               key_,
                               value_,
                               at(f_.bias),
                               at(f_.mask),
                               at(f_.lengths),
                               at(f_.key_lengths),
                               kAbsent,
                               kAbsent,
                               kAbsent,
                               kAbsent,
                               kAbsent,
                               at(f_.scales),
                               at(f_.offsets),
                               at(f_.table),
                               kAbsent,
                               kAbsent,
                               at(f_.key_scale),
                               at(f_.key_offset),
                               at(f_.value_scale),
                               at(f_.value_offset),
                               kAbsent,
                               kAbsent,
                               kAbsent,
                               at(f_.query_rope),
                               at(f_.key_rope),
                               kAbsent};
    if (v4) arguments.insert(arguments.end(), {kAbsent, at(f_.sinks)});
    arguments.insert(arguments.end(),
                     {heads_, at(f_.scale), at(f_.before), at(f_.after), at(f_.layout),
                      at(f_.key_heads), at(f_.mode), at(f_.precision), at(f_.block_size),
                      at(f_.scales_mode), with_lse, at(f_.key_mode), at(f_.value_mode)});
    if (v4) arguments.emplace_back(0);
    arguments.insert(arguments.end(), {out, lse});
    plan_.call(v4 ? *FusedV4.op : *FusedV3.op, arguments);
    if (!makes) return;  // a graph's task must be the same kernels for any lengths
    fill_tail(out, out_layout_.find('T'), 0);
    if (with_lse) fill_tail(lse, 0, INFINITY);
  }

  // Its sparse modes from 10 are those from 0, in high precision.
  void prompt() {
    const int64_t mode = at(f_.mode).integer();
    const bool precise = mode >= 10 && mode <= 14;
    const Tensor out = make_output();
    plan_.call(Prompt, {query_,
                        key_,
                        value_,
                        at(f_.bias),
                        at(f_.mask),
                        list_or_empty(f_.lengths),
                        list_or_empty(f_.key_lengths),
                        kAbsent,
                        kAbsent,
                        kAbsent,
                        kAbsent,
                        kAbsent,
                        heads_,
                        at(f_.scale),
                        at(f_.before),
                        at(f_.after),
                        at(f_.layout),
                        at(f_.key_heads),
                        precise ? mode - 10 : mode,
                        int(!precise),
                        out});
    fill_tail(out, 0, 0);
  }

  void incre() {
    plan_.call(Incre, {query_,           key_,           value_,           at(f_.bias),
                       at(f_.mask),      at(f_.lengths), kAbsent,          kAbsent,
                       kAbsent,          kAbsent,        kAbsent,          at(f_.scales),
                       at(f_.offsets),   at(f_.table),   kAbsent,          heads_,
                       at(f_.scale),     at(f_.layout),  at(f_.key_heads), at(f_.block_size),
                       at(f_.precision), make_output()});
  }

 private:
  Value at(int index) const {
    static constexpr dh_value kNone{.kind = DH_NONE};
    return index < 0 ? Value(kNone) : plan_.argument(index);
  }
  Arg list_or_empty(int index) const {
    return at(index).is_none() ? Arg(std::span<const dh_value>()) : Arg(at(index));
  }

  Dims sizes_in(std::string_view layout, int64_t head) const {
    Dims sizes;
    for (char axis : layout) {
      const size_t own = layout_.find(axis);
      decline_if(own == layout_.npos && axis != 'N' && axis != 'D' && axis != 'H',
                 "there is no such layout");
      sizes.push_back(axis == 'D'   ? head
                      : axis == 'N' ? heads_
                      : axis == 'H' ? heads_ * head
                                    : query_.sizes[own]);
    }
    return sizes;
  }

  Tensor make_output() {
    const bool merged = at(f_.table).is_tensor() ? value_.rank() == 3 : layout_ == "BSH";
    const int64_t head = value_.rank() == 5 ? value_.sizes[2] * value_.sizes[4]
                                            : value_.sizes[-1] / (merged ? key_heads_ : 1);
    return plan_.make_output(query_.dtype, sizes_in(out_layout_, head));
  }

  // CANN leaves the tokens after the last sequence unwritten.
  void fill_tail(const Tensor& result, int axis, double number) {
    const Value ends = at(f_.lengths);
    if (!packed_ || ends.size() == 0 || axis < 0) return;
    const int64_t end = ends[ends.size() - 1].integer();
    if (0 <= end && end < result.sizes[axis])
      plan_.fill(result.narrowed(axis, end, result.sizes[axis] - end), number);
  }

  Plan& plan_;
  const Form& f_;
  const Tensor query_ = at(0).tensor(), key_ = at(1).tensor(), value_ = at(2).tensor();
  const std::string_view both_ = at(f_.layout).text(), layout_ = both_.substr(0, both_.find('_')),
                         out_layout_ = both_.substr(both_.find('_') + 1);
  const bool packed_ = layout_.find('T') != layout_.npos;
  const int64_t heads_ = at(f_.heads).integer(),
                key_heads_ = at(f_.key_heads).integer() ? at(f_.key_heads).integer() : heads_;
};

const std::string kOptions =
    "pse_shift atten_mask actual_seq_lengths actual_seq_lengths_kv dequant_scale1 quant_scale1 "
    "dequant_scale2 quant_scale2 quant_offset2 antiquant_scale antiquant_offset "
    "key_antiquant_scale key_antiquant_offset value_antiquant_scale value_antiquant_offset "
    "block_table query_padding_size kv_padding_size key_shared_prefix value_shared_prefix "
    "actual_shared_prefix_len query_rope key_rope key_rope_antiquant_scale num_heads scale "
    "pre_tokens next_tokens input_layout num_key_value_heads sparse_mode inner_precise block_size "
    "antiquant_mode key_antiquant_mode value_antiquant_mode softmax_lse_flag";
const std::string kOptionsV2 =
    "query_rope key_rope pse_shift atten_mask actual_seq_qlen actual_seq_kvlen block_table "
    "dequant_scale_query dequant_scale_key dequant_offset_key dequant_scale_value "
    "dequant_offset_value dequant_scale_key_rope quant_scale_out quant_offset_out quant_scale_p "
    "learnable_sink num_query_heads num_key_value_heads softmax_scale pre_tokens next_tokens "
    "input_layout sparse_mode block_size query_quant_mode key_quant_mode value_quant_mode "
    "inner_precise return_softmax_lse query_dtype key_dtype value_dtype query_rope_dtype "
    "key_rope_dtype key_shared_prefix_dtype value_shared_prefix_dtype dequant_scale_query_dtype "
    "dequant_scale_key_dtype dequant_scale_value_dtype dequant_scale_key_rope_dtype out_dtype";
const Form kFused("query key value " + kOptions), kInto("query key value out lse " + kOptions);
const Form kFusedV2("query key value " + kOptionsV2),
    kIntoV2("query key value out lse " + kOptionsV2);
const Form kPrompt(
    "query key value padding_mask atten_mask pse_shift actual_seq_lengths deq_scale1 quant_scale1 "
    "deq_scale2 quant_scale2 quant_offset2 num_heads scale_value pre_tokens next_tokens "
    "input_layout num_key_value_heads actual_seq_lengths_kv sparse_mode");
const Form kIncre(
    "query key value padding_mask atten_mask pse_shift actual_seq_lengths antiquant_scale "
    "antiquant_offset block_table dequant_scale1 quant_scale1 dequant_scale2 quant_scale2 "
    "quant_offset2 kv_padding_size num_heads scale_value input_layout num_key_value_heads "
    "block_size inner_precise");

template <const Form& form, void (Attention::*body)() = &Attention::fused>
Kernel attention(const char* op) {
  return {op, form.arguments.c_str(), form.out < 0 ? kOwnOutputs : kStrided,
          +[](Plan& plan) { (Attention(plan, form).*body)(); }};
}

void merge_attention(Plan& plan, Value lses, Value outs, int64_t with_lse) {
  decline_if(outs.size() == 0 || lses.size() == 0, "there is nothing to merge");
  const Tensor first = outs[0].tensor(), out = plan.make_output(first.dtype, first.sizes);
  const Tensor lse = plan.make_output(DH_FLOAT32, with_lse ? lses[0].tensor().sizes : Dims{0});
  plan.call(Update, {lses, outs, with_lse, out, with_lse ? lse : Tensor()});
}

const Kernels kernels{
    attention<kFused>("npu::npu_fused_infer_attention_score"),
    attention<kFusedV2>("npu::npu_fused_infer_attention_score_v2"),
    attention<kInto>("npu::_fused_infer_attention_score_into"),
    attention<kIntoV2>("npu::_fused_infer_attention_score_v2_into"),
    attention<kPrompt, &Attention::prompt>("npu::npu_prompt_flash_attention"),
    attention<kIncre, &Attention::incre>("npu::npu_incre_flash_attention"),
    {"npu::_attention_update", "lse local_out update_type", kOwnOutputs, merge_attention},
};

}  // namespace
}  // namespace npu
