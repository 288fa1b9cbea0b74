// Long short-term memory: one cell, and whole sequences.
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>

#include "opapi/operators/common.h"

namespace emulator {
namespace {

// The gates after their activations, in torch's order.
struct Gates {
  Tensor input, forget, candidate, output;

  static Gates split(In all) {
    const Tensors each = all.chunk(4, -1);
    return {each[0], each[1], each[2], each[3]};
  }
  static Gates activate(In sums) {
    const Gates raw = split(sums);
    return {raw.input.sigmoid(), raw.forget.sigmoid(), raw.candidate.tanh(), raw.output.sigmoid()};
  }
  Tensor cell(In before) const { return forget * before + input * candidate; }

  // The gradients of the sums behind the gates, and of the cell before.
  std::pair<Tensor, Tensor> backward(In of_hidden, In of_cell, In before, In tanh_cell) const {
    const Tensor total = of_cell + at::tanh_backward(of_hidden * output, tanh_cell);
    return {at::cat({at::sigmoid_backward(total * candidate, input),
                     at::sigmoid_backward(total * before, forget),
                     at::tanh_backward(total * input, candidate),
                     at::sigmoid_backward(of_hidden * tanh_cell, output)},
                    -1),
            total * forget};
  }
};

// A run is one direction of one layer. Each has its own parameters and saved tensors.
struct Runs {
  int64_t directions, parameters, steps;

  Runs(In sequence, List all, bool biased, int64_t layers, bool bidirectional, Opt packing,
       double dropout)
      : directions(bidirectional ? 2 : 1), parameters(biased ? 4 : 2), steps(sequence.size(0)) {
    require(!packing && (dropout == 0 || layers == 1), kUnsupported,
            "packed sequences and dropout are not emulated");
    require(int64_t(all.size()) == layers * directions * parameters, kRefused,
            "the number of parameters is wrong");
  }
  int64_t time(int64_t run, int64_t step) const {
    return run % directions ? steps - 1 - step : step;
  }
  Tensor joined(List hidden, int64_t layer) const {
    return at::cat(at::TensorList(hidden).slice(layer * directions, directions), -1);
  }
};

Tensor timeFirst(In x, bool batch_first) { return batch_first ? x.transpose(0, 1) : x; }

}  // namespace

ACLNN(ThnnFusedLstmCell,
      takes({F32 | F16}).since(kCann90).check(agree::inDtype<0, 1, 2, 3, 4, 5, 6, 7>),
      [](In from_input, In from_hidden, In before, Opt input_bias, Opt hidden_bias, Out, Out, Out) {
        const Tensor sums = from_input + from_hidden;
        const Gates gates =
            Gates::activate(input_bias ? sums + *input_bias + hidden_bias.value() : sums);
        const Tensor cell = gates.cell(before);
        return std::tuple(gates.output * cell.tanh(), cell,
                          at::cat({gates.input, gates.forget, gates.candidate, gates.output}, -1));
      });
// Both gradients are called optional, and neither may be null.
ACLNN(ThnnFusedLstmCellBackward,
      takes({F32 | F16})
          .rank(2, 2)
          .since(kCann90)
          .check(agree::inDtype<0, 1, 2, 3, 4, 6, 7, 8>)
          .check(agree::inShape<0, 1, 2, 3, 7>),
      [](In of_hidden, In of_cell, In before, In cell, In gates, bool biased, Out, Out, Out) {
        const auto [of_sums, of_before] =
            Gates::split(gates).backward(of_hidden, of_cell, before, cell.tanh());
        return std::tuple(of_sums, of_before, biased ? of_sums.sum(0) : Tensor());
      });

ACLNN(LSTM, takes({F16 | F32, F16 | F32, F16 | F32, I64, F16 | F32}).rank(0, 3).since(kCann90),
      [](In input, List parameters, List state, Opt packing, bool biased, int64_t layers,
         double dropout, bool training, bool bidirectional, bool batch_first, Out out,
         Out last_hidden, Out last_cell, OptOutList inputs, OptOutList candidates,
         OptOutList forgets, OptOutList outputs, OutList hiddens, OutList cells,
         OptOutList tanh_cells) {
        Tensor x = timeFirst(input, batch_first);
        const Runs runs(x, parameters, biased, layers, bidirectional, packing,
                        training ? dropout : 0);
        for (int64_t run = 0; run < layers * runs.directions; ++run) {
          const Tensor* own = &parameters[run * runs.parameters];
          const Tensor from_input =
              biased ? at::linear(x, own[0], own[2] + own[3]) : at::linear(x, own[0]);
          Tensor hidden = state.at(0)[run], cell = state.at(1)[run];
          for (int64_t step = 0; step < runs.steps; ++step) {
            const int64_t t = runs.time(run, step);
            const auto save = [&](List to, In value) { assign(to.at(run)[t], value); };
            const Gates gates = Gates::activate(from_input[t] + at::linear(hidden, own[1]));
            save(cells, cell = gates.cell(cell));
            save(hiddens, hidden = gates.output * cell.tanh());
            if (!training) continue;
            save(inputs, gates.input);
            save(forgets, gates.forget);
            save(candidates, gates.candidate);
            save(outputs, gates.output);
            save(tanh_cells, cell.tanh());
          }
          assign(last_hidden[run], hidden);
          assign(last_cell[run], cell);
          if ((run + 1) % runs.directions == 0) x = runs.joined(hiddens, run / runs.directions);
        }
        assign(out, timeFirst(x, batch_first));
      });

ACLNN(LstmBackward,
      takes({F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32,
             F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32, I64, F16 | F32})
          .since(kCann90),
      [](In input, List state, List parameters, Opt grad, Opt of_last_hidden, Opt of_last_cell,
         List inputs, List candidates, List forgets, List outputs, List hiddens, List cells,
         List tanh_cells, Opt packing, bool biased, int64_t layers, double dropout, bool,
         bool bidirectional, bool batch_first, OptFlags, Out of_input, Out of_first_hidden,
         Out of_first_cell, OutList of_parameters) {
        const Tensor sequence = timeFirst(input, batch_first), zero = at::zeros_like(state.at(0));
        const Runs runs(sequence, parameters, biased, layers, bidirectional, packing, dropout);
        Tensor above =
            grad ? timeFirst(*grad, batch_first) : at::zeros_like(runs.joined(hiddens, 0));
        for (int64_t layer = layers - 1; layer >= 0; --layer) {
          const Tensor x = layer ? runs.joined(hiddens, layer - 1) : sequence,
                       below = at::zeros_like(x);
          for (int64_t run = layer * runs.directions; run < (layer + 1) * runs.directions; ++run) {
            const Tensor *own = &parameters[run * runs.parameters],
                         *sums = &of_parameters.at(run * runs.parameters);
            for (int64_t i = 0; i < runs.parameters; ++i) sums[i].zero_();
            const Tensor of_outputs = above.chunk(runs.directions, -1)[run % runs.directions];
            Tensor of_hidden = of_last_hidden.value_or(zero)[run],
                   of_cell = of_last_cell.value_or(zero)[run];
            for (int64_t step = runs.steps - 1; step >= 0; --step) {
              const int64_t t = runs.time(run, step);
              const auto before = [&](List saved, In first) {
                return step ? saved.at(run)[runs.time(run, step - 1)] : first[run];
              };
              const Gates gates{inputs.at(run)[t], forgets.at(run)[t], candidates.at(run)[t],
                                outputs.at(run)[t]};
              Tensor of_sums;
              std::tie(of_sums, of_cell) =
                  gates.backward(of_hidden + of_outputs[t], of_cell, before(cells, state.at(1)),
                                 tanh_cells.at(run)[t]);
              of_hidden = of_sums.mm(own[1]);
              below[t].addmm_(of_sums, own[0]);
              sums[0].addmm_(of_sums.t(), x[t]);
              sums[1].addmm_(of_sums.t(), before(hiddens, state[0]));
              for (int64_t i = 2; i < runs.parameters; ++i) sums[i].add_(of_sums.sum(0));
            }
            assign(of_first_hidden[run], of_hidden);
            assign(of_first_cell[run], of_cell);
          }
          above = below;
        }
        assign(of_input, timeFirst(above, batch_first));
      });

}  // namespace emulator
