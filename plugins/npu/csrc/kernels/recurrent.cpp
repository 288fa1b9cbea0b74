// One step of an LSTM, after its two matrix products.
#include "kernel.h"

namespace npu {
namespace {

const auto LstmCell =
    aclnn<In, In, In, In, In, Out, Out, Out>("ThnnFusedLstmCell", kF16 | kF32).not_reentrant();
const auto LstmCellBackward =
    aclnn<In, In, In, In, In, Flag, Out, Out, Out>("ThnnFusedLstmCellBackward", kF16 | kF32);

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
    {"aten::_thnn_fused_lstm_cell", "input_gates hidden_gates cx input_bias hidden_bias", kStrided,
     LstmCell},
    {"aten::_thnn_fused_lstm_cell_backward_impl", "grad_hy grad_cy cx cy workspace has_bias",
     kStrided, cell_backward},
};

}  // namespace
}  // namespace npu
