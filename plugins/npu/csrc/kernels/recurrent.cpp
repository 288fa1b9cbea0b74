// An LSTM over whole sequences, and one step of it after its two matrix products.
#include "kernel.h"

namespace npu {
namespace {

const auto LstmCell =
    aclnn<In, In, In, In, In, Out, Out, Out>("ThnnFusedLstmCell", kF16 | kF32).not_reentrant();
const auto LstmCellBackward =
    aclnn<In, In, In, In, In, Flag, Out, Out, Out>("ThnnFusedLstmCellBackward", kF16 | kF32);
const auto Lstm =
    aclnn<In, InList, InList, Aux, Flag, Int, Double, Flag, Flag, Flag, Out, Out, Out, OutList,
          OutList, OutList, OutList, OutList, OutList, OutList>("LSTM", kF16 | kF32, 3);
const auto LstmBackward =
    aclnn<In, InList, InList, In, In, In, InList, InList, InList, InList, InList, InList, InList,
          Aux, Flag, Int, Double, Flag, Flag, Flag, Flags, Out, Out, Out, OutList>("LstmBackward",
                                                                                   kF16 | kF32, 3);

// The four gates, the hidden state, the cell and its tanh.
constexpr int kSavedOfStep = 7;
constexpr bool kBatchFirst = false;

// The arguments that npu::_lstm and its backward share, from position `first`.
struct Sequences {
  Tensor x, batch_sizes;
  std::vector<Tensor> state;
  Value weights;
  bool bidirectional;

  Sequences(const Plan& plan, int first)
      : x(plan.argument(first).tensor()),
        batch_sizes(plan.argument(first + 4).tensor()),
        state{plan.argument(first + 1).tensor(), plan.argument(first + 2).tensor()},
        weights(plan.argument(first + 3)),
        bidirectional(plan.argument(first + 5).integer()) {
    decline_if(!x.is(Lstm->dtypes), "CANN's LSTM does not take this dtype");
    decline_if(x.rank() != 3 || state[0].rank() != 3 || !x.numel() || !state[0].numel(),
               "the input and the state need three dimensions, none of them empty");
  }
  int64_t runs() const { return state[0].sizes[0]; }
  int64_t layers() const { return runs() / (1 + bidirectional); }
  bool biased() const { return weights.size() == 4 * runs(); }
  Dims output_sizes() const {
    return {x.sizes[0], x.sizes[1], state[0].sizes[2] * (1 + bidirectional)};
  }
  Dims saved_sizes() const {
    return {runs(), kSavedOfStep, x.sizes[0], state[0].sizes[1], state[0].sizes[2]};
  }
  // With batch sizes, CANN takes time and batch as one axis.
  Tensor rows(Plan& plan, const Tensor& tensor) const {
    if (!batch_sizes) return tensor;
    return plan.contiguous(tensor).reshaped({tensor.sizes[0] * tensor.sizes[1], tensor.sizes[2]});
  }
};

// CANN has a list for each thing that it saves, with a tensor for each layer and direction.
void append_lists(std::vector<Arg>& arguments, std::vector<Tensor> (&lists)[kSavedOfStep],
                  const Tensor& saved) {
  for (int part = 0; part < kSavedOfStep; ++part) {
    for (int64_t run = 0; run < saved.sizes[0]; ++run) {
      lists[part].push_back(saved.selected(0, run).selected(0, part));
    }
    arguments.push_back(lists[part].empty() ? Arg() : Arg(lists[part]));
  }
}

void lstm(Plan& plan) {
  const Sequences in(plan, 0);
  const bool saves = plan.argument(6).integer();
  const Tensor x = in.rows(plan, in.x), out = plan.make_output(x.dtype, in.output_sizes()),
               hidden = plan.make_output(x.dtype, in.state[0].sizes),
               cell = plan.make_output(x.dtype, in.state[0].sizes),
               saved = plan.make_output(x.dtype, saves ? in.saved_sizes() : Dims{0});
  std::vector<Arg> arguments{x,           in.weights, in.state, in.batch_sizes,   in.biased(),
                             in.layers(), 0.0,        saves,    in.bidirectional, kBatchFirst,
                             out,         hidden,     cell};
  std::vector<Tensor> lists[kSavedOfStep];
  append_lists(arguments, lists, saved);
  plan.call(*Lstm.op, arguments);
}

void lstm_backward(Plan& plan, Tensor of_output, const Tensor& of_hidden, const Tensor& of_cell) {
  const Sequences in(plan, 3);
  const Tensor saved = plan.argument(9).tensor(), x = in.rows(plan, in.x);
  decline_if(saved.sizes != in.saved_sizes(), "the forward call saved something else");
  // For packed sequences, CANN would give its own zeros the wrong shape.
  if (!of_output) of_output = plan.full(x.dtype, in.output_sizes(), 0);
  of_output = in.rows(plan, of_output);
  const Tensor of_x = in.rows(plan, plan.make_output(x.dtype, in.x.sizes)),
               of_first_hidden = plan.make_output(x.dtype, in.state[0].sizes),
               of_first_cell = plan.make_output(x.dtype, in.state[0].sizes);
  std::vector<Tensor> of_weights, lists[kSavedOfStep];
  for (int index = 0; index < in.weights.size(); ++index) {
    of_weights.push_back(plan.make_output(x.dtype, in.weights[index].tensor().sizes));
  }
  std::vector<Arg> arguments{x, in.state, in.weights, of_output, of_hidden, of_cell};
  append_lists(arguments, lists, saved);
  arguments.insert(arguments.end(),
                   {in.batch_sizes, in.biased(), in.layers(), 0.0, true, in.bidirectional,
                    kBatchFirst, Arg(), of_x, of_first_hidden, of_first_cell, of_weights});
  plan.call(*LstmBackward.op, arguments);
}

void cell_backward(Plan& plan, Tensor of_hidden, Tensor of_cell, const Tensor& before, Value after,
                   const Tensor& gates, bool has_bias) {
  decline_if(before.numel() == 0, "the batch is empty");
  // CANN calls both gradients optional, and yet needs both.
  if (!of_hidden) of_hidden = plan.full(before.dtype, before.sizes, 0);
  if (!of_cell) of_cell = plan.full(before.dtype, before.sizes, 0);
  Tensor of_bias = has_bias ? plan.out(2) : plan.scratch(gates.dtype, {gates.sizes[1]});
  plan.call(LstmCellBackward,
            {of_hidden, of_cell, before, after, gates, has_bias, plan.out(), plan.out(1), of_bias});
}

const Kernels kernels{
    {"npu::_lstm", "x hidden cell weights batch_sizes bidirectional saves", kOwnOutputs, lstm},
    {"npu::_lstm_backward",
     "of_output of_hidden of_cell x hidden cell weights batch_sizes bidirectional saved",
     kOwnOutputs, lstm_backward},
    {"aten::_thnn_fused_lstm_cell", "input_gates hidden_gates cx input_bias hidden_bias", kStrided,
     LstmCell},
    {"aten::_thnn_fused_lstm_cell_backward_impl", "grad_hy grad_cy cx cy workspace has_bias",
     kStrided, cell_backward},
};

}  // namespace
}  // namespace npu
