// Long short-term memory and gated recurrent units: one cell, and whole sequences.
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/where.h>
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

// What a run saves of each step, in CANN's order. Each has the axes time, batch and feature.
struct Saved {
  Tensor input, candidate, forget, output, hidden, cell, tanh_cell;

  Tensors all() const { return {input, candidate, forget, output, hidden, cell, tanh_cell}; }
};

// One direction of one layer of an LSTM. Its weights lie as torch's do.
struct Run {
  Tensor x, of_input, of_hidden, first_hidden, first_cell;
  bool reversed = false;
  // Where a sequence has a step, if some are shorter. Elsewhere the state stays, and the output is
  // 0.
  Tensor live;

  int64_t steps() const { return x.size(0); }
  int64_t time(int64_t step) const { return reversed ? steps() - 1 - step : step; }
  Tensor ifLive(int64_t t, In value, In otherwise) const {
    return live.defined() ? at::where(live[t], value, otherwise) : value;
  }
  Tensor outputs(In hidden) const { return live.defined() ? hidden.masked_fill(~live, 0) : hidden; }

  Saved forward(Opt bias) const {
    const auto room = [&] { return x.new_empty({steps(), x.size(1), of_hidden.size(1)}); };
    const Tensor sums = at::linear(x, of_input, bias), weight = of_hidden.t().contiguous();
    const Gates all = Gates::split(sums);
    // The gates take the place of their sums.
    const Saved saved{all.input, room(), all.forget, all.output, room(), room(), room()};
    Tensor hidden = first_hidden, cell = first_cell;
    for (int64_t step = 0; step < steps(); ++step) {
      const int64_t t = time(step);
      const Tensor now = sums[t].addmm_(hidden, weight);
      const Tensor candidate = saved.candidate[t].copy_(all.candidate[t]).tanh_();
      now.sigmoid_();
      cell = ifLive(t, (all.forget[t] * cell).addcmul_(all.input[t], candidate), cell);
      saved.cell[t].copy_(cell);
      hidden = ifLive(t, all.output[t] * saved.tanh_cell[t].copy_(cell).tanh_(), hidden);
      saved.hidden[t].copy_(hidden);
    }
    return saved;
  }

  // From the gradients of the outputs and of the last state: those of the members, and of the bias.
  std::pair<Run, Tensor> backward(const Saved& saved, In of_outputs, In last_hidden,
                                  In last_cell) const {
    const Tensor zero = x.new_zeros({}),
                 of_sums = x.new_empty({steps(), x.size(1), of_input.size(0)}),
                 hiddens = x.new_empty(saved.hidden.sizes());
    Tensor of_state = last_hidden, of_cell = last_cell;
    for (int64_t step = steps() - 1; step >= 0; --step) {
      const int64_t t = time(step);
      const auto before = [&](In all, In first) { return step ? all[time(step - 1)] : first; };
      const Gates gates{saved.input[t], saved.forget[t], saved.candidate[t], saved.output[t]};
      const auto [through, of_before] = gates.backward(
          of_state + of_outputs[t], of_cell, before(saved.cell, first_cell), saved.tanh_cell[t]);
      assign(of_sums[t], ifLive(t, through, zero));
      assign(hiddens[t], before(saved.hidden, first_hidden));
      of_state = ifLive(t, of_sums[t].mm(of_hidden), of_state);
      of_cell = ifLive(t, of_before, of_cell);
    }
    const Tensor across = of_sums.flatten(0, 1).t();
    return {{of_sums.matmul(of_input), across.mm(x.flatten(0, 1)), across.mm(hiddens.flatten(0, 1)),
             of_state, of_cell},
            across.sum(1)};
  }
};

// The layers and directions of aclnnLSTM. A packed input keeps its padding, as torch_npu packs it.
struct Runs {
  List parameters, state;
  int64_t directions, stride;
  bool batch_first;
  Tensor live;

  Runs(List parameters, List state, Opt batch_sizes, bool biased, int64_t layers, double dropout,
       bool bidirectional, bool batch_first)
      : parameters(parameters),
        state(state),
        directions(bidirectional ? 2 : 1),
        stride(biased ? 4 : 2),
        batch_first(batch_first) {
    require(dropout == 0 || layers == 1, kNotEmulated, "a card would leave the dropout out");
    require(std::ssize(parameters) == layers * directions * stride, kRefused,
            "the number of parameters is wrong");
    if (batch_sizes)
      live = (at::arange(state.at(0).size(1)) < batch_sizes->unsqueeze(1)).unsqueeze(2);
  }
  Tensor timeFirst(In x) const {
    if (live.defined()) return x.reshape({live.size(0), live.size(1), -1});
    return batch_first ? x.transpose(0, 1) : x;
  }
  Tensor laidAs(In out, In x) const { return live.defined() ? x.reshape_as(out) : timeFirst(x); }
  const Tensor* own(int64_t i) const { return &parameters[i * stride]; }
  Run run(int64_t i, In x) const {
    return {x, own(i)[0], own(i)[1], state.at(0)[i], state.at(1)[i], i % directions == 1, live};
  }
};

// The sizes of a call of aclnnLSTM or of its backward, which number their arguments differently.
struct LstmSizes {
  const Call& call;
  int64_t steps, batch, width, hidden, directions, runs;
  bool packed, biased, batch_first;

  // From `options` on come the batch sizes, and then the flags that both operators have.
  LstmSizes(const Call& call, size_t options, int64_t hidden) : call(call), hidden(hidden) {
    const auto number = [&](size_t i) { return call.arguments[options + i].word.integer; };
    const Shape& x = call.tensor(0).shape;
    packed = call.arguments[options].present;
    require(x.size() == (packed ? 2u : 3u), kRefused,
            "the input has two dimensions with batch sizes, and otherwise three");
    biased = number(1), directions = 1 + number(5), runs = number(2) * directions;
    batch_first = number(6) && !packed, width = x.back();
    steps = packed ? call.tensor(options).numel() : x[batch_first];
    require(!packed || (steps && x[0] % steps == 0), kRefused, "packed rows keep their padding");
    batch = packed ? x[0] / steps : x[!batch_first];
    for (const Layout& each : call.tensors) {
      if (each.dtype != kInt64) agree::withDtype(each, call.tensor(0).dtype);
    }
  }
  Shape state() const { return {runs, batch, hidden}; }
  Shape output() const {
    return {batch_first ? batch : steps, batch_first ? steps : batch, directions * hidden};
  }
  void requireList(size_t argument, const std::vector<Shape>& shapes) const {
    const auto fits = [&](int index, const Shape& shape) {
      return index != Argument::kAbsent && call.tensors[index].shape == shape;
    };
    require(std::ranges::equal(call.arguments[argument].tensors, shapes, fits), kRefused, "list ",
            argument, " has the wrong length or shapes");
  }
  void requireParameters(size_t argument) const {
    std::vector<Shape> shapes;
    for (int64_t run = 0; run < runs; ++run) {
      shapes.push_back({4 * hidden, run < directions ? width : directions * hidden});
      shapes.push_back({4 * hidden, hidden});
      shapes.insert(shapes.end(), biased ? 2 : 0, Shape{4 * hidden});
    }
    requireList(argument, shapes);
  }
  void requireSaved(size_t first) const {
    for (size_t i = first; i < first + 7; ++i)
      requireList(i, std::vector(runs, Shape{steps, batch, hidden}));
  }
};

void suitsLstm(const Call& call) {
  if (call.tensor(0).numel() == 0) return;
  require(call.tensor(11).rank() == 3, kRefused, "the last state has three dimensions");
  const LstmSizes sizes(call, 3, call.tensor(11).shape[2]);
  sizes.requireParameters(1);
  sizes.requireList(2, {sizes.state(), sizes.state()});
  agree::withShape(call, {10}, sizes.output());
  agree::withShape(call, {11, 12}, sizes.state());
  if (call.arguments[7].word.integer) sizes.requireSaved(13);
}

void suitsLstmBackward(const Call& call) {
  require(call.tensor(22).rank() == 3, kRefused, "the first state has three dimensions");
  const LstmSizes sizes(call, 13, call.tensor(22).shape[2]);
  sizes.requireList(1, {sizes.state(), sizes.state()});
  sizes.requireParameters(2), sizes.requireParameters(24), sizes.requireSaved(6);
  const Shape rows{sizes.steps * sizes.batch, sizes.output()[2]};
  agree::withShape(call, {3}, sizes.packed ? rows : sizes.output());
  agree::withShape(call, {4, 5, 22, 23}, sizes.state());
  agree::inShape<0, 21>(call);
  require(!sizes.packed || call.arguments[3].present, kRefused,
          "with batch sizes, the output needs a gradient");
  for (const Layout& each : call.tensors) {
    require(each.format == (each.rank() == 3 ? kNCL : kND), kRefused,
            "a tensor of three dimensions must be NCL, and any other ND");
  }
}

// The legacy operators take each weight transposed, and a mask of floats or else one number.
Run legacyRun(In x, In of_input, In of_hidden, In hidden, In cell, Opt mask, Text direction,
              Text order) {
  require(order == "ifjo" || order == "ifco", kNotEmulated, "the gate order ", order,
          " is not emulated");
  require(!mask || mask->dim() == 0 || mask->dim() == 3, kNotEmulated, "lengths are not emulated");
  const Shape state{x.size(1), of_hidden.size(0)};
  return {x,
          of_input.t(),
          of_hidden.t(),
          hidden.reshape(state),
          cell.reshape(state),
          direction == "REDIRECTIONAL",
          mask && mask->dim() ? mask->slice(2, 0, 1) != 0 : Tensor()};
}

Tensors legacyForward(const Run& run, Opt bias) {
  const Saved saved = run.forward(bias);
  return {run.outputs(saved.hidden), saved.hidden, saved.cell,   saved.input,
          saved.candidate,           saved.forget, saved.output, saved.tanh_cell};
}

void checkGru(Opt lengths, Text direction, Text order) {
  require((!lengths || lengths->dim() == 0) && direction == "UNIDIRECTIONAL" && order == "rzh",
          kNotEmulated, "only whole sequences, forward and in torch's gate order, are emulated");
}

// The legacy interface casts bfloat16 and private formats to what the kernels take.
constexpr Limits kLegacyRecurrent = takes({FLOATS, FLOATS | U8}).allPacked();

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

// Outside training, the lists of saved tensors are not written.
ACLNN(LSTM,
      takes({F16 | F32, F16 | F32, F16 | F32, I64, F16 | F32})
          .rank(0, 3)
          .since(kCann90)
          .check(suitsLstm),
      [](In input, List parameters, List state, Opt batch_sizes, bool biased, int64_t layers,
         double dropout, bool training, bool bidirectional, bool batch_first, Out out,
         Out last_hidden, Out last_cell, OptOutList inputs, OptOutList candidates,
         OptOutList forgets, OptOutList outputs, OptOutList hiddens, OptOutList cells,
         OptOutList tanh_cells) {
        const Runs runs(parameters, state, batch_sizes, biased, layers, training ? dropout : 0,
                        bidirectional, batch_first);
        const Tensors lists[] = {inputs, candidates, forgets, outputs, hiddens, cells, tanh_cells};
        Tensor x = runs.timeFirst(input);
        for (int64_t layer = 0, i = 0; layer < layers; ++layer) {
          Tensors results;
          for (; i < (layer + 1) * runs.directions; ++i) {
            const Run run = runs.run(i, x);
            const Saved saved =
                run.forward(biased ? std::optional(runs.own(i)[2] + runs.own(i)[3]) : std::nullopt);
            for (size_t list = 0; training && list < std::size(lists); ++list)
              assign(lists[list].at(i), saved.all()[list]);
            assign(last_hidden[i], saved.hidden[run.time(run.steps() - 1)]);
            assign(last_cell[i], saved.cell[run.time(run.steps() - 1)]);
            results.push_back(run.outputs(saved.hidden));
          }
          x = at::cat(results, -1);
        }
        assign(out, runs.laidAs(out, x));
      });

ACLNN(LstmBackward,
      takes({F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32,
             F16 | F32, F16 | F32, F16 | F32, F16 | F32, F16 | F32, I64, F16 | F32})
          .since(kCann90)
          .check(suitsLstmBackward),
      [](In input, List state, List parameters, Opt grad, Opt of_last_hidden, Opt of_last_cell,
         List inputs, List candidates, List forgets, List outputs, List hiddens, List cells,
         List tanh_cells, Opt batch_sizes, bool biased, int64_t layers, double dropout, bool,
         bool bidirectional, bool batch_first, OptFlags, Out of_input, Out of_first_hidden,
         Out of_first_cell, OutList of_parameters) {
        const Runs runs(parameters, state, batch_sizes, biased, layers, dropout, bidirectional,
                        batch_first);
        const auto joined = [&](int64_t layer) {
          return at::cat(at::TensorList(hiddens).slice(layer * runs.directions, runs.directions),
                         -1);
        };
        const Tensor zero = at::zeros_like(state.at(0));
        Tensor above = grad ? runs.timeFirst(*grad) : at::zeros_like(joined(0));
        for (int64_t layer = layers - 1; layer >= 0; --layer) {
          const Tensor x = layer ? joined(layer - 1) : runs.timeFirst(input),
                       below = at::zeros_like(x);
          for (int64_t i = layer * runs.directions; i < (layer + 1) * runs.directions; ++i) {
            const Saved saved{inputs.at(i),  candidates.at(i), forgets.at(i),   outputs.at(i),
                              hiddens.at(i), cells.at(i),      tanh_cells.at(i)};
            const auto [of, of_bias] = runs.run(i, x).backward(
                saved, above.chunk(runs.directions, -1)[i % runs.directions],
                of_last_hidden.value_or(zero)[i], of_last_cell.value_or(zero)[i]);
            const Tensor found[] = {of.of_input, of.of_hidden, of_bias, of_bias};
            for (int64_t k = 0; k < runs.stride; ++k)
              assign(of_parameters.at(i * runs.stride + k), found[k]);
            assign(of_first_hidden[i], of.first_hidden);
            assign(of_first_cell[i], of.first_cell);
            below.add_(of.x);
          }
          above = below;
        }
        assign(of_input, runs.laidAs(of_input, above));
      });

// torch_npu takes these for an LSTM of several layers, of two directions or without a bias. The
// weight is the input's and the hidden state's, one above the other.
LEGACY(DynamicRNN, "direction gate_order", kLegacyRecurrent,
       [](In x, In weight, In bias, Opt mask, In hidden, In cell, Out, Out, Out, Out, Out, Out, Out,
          Out, Text direction, Text order) {
         const Tensors both = weight.tensor_split(Ints{x.size(2)});
         return legacyForward(legacyRun(x, both[0], both[1], hidden, cell, mask, direction, order),
                              bias);
       });
LEGACY(DynamicRNNGrad, "direction gate_order", kLegacyRecurrent,
       [](In x, In weight, In, In, In hidden, In cell, In hiddens, In cells, In grad, In of_hidden,
          In of_cell, In inputs, In candidates, In forgets, In outputs, In tanh_cells, Opt mask,
          Opt, Opt, Opt, Opt, Out, Out, Out, Out, Out, Text direction, Text order) {
         const Tensors both = weight.tensor_split(Ints{x.size(2)});
         const auto [of, of_bias] =
             legacyRun(x, both[0], both[1], hidden, cell, mask, direction, order)
                 .backward({inputs, candidates, forgets, outputs, hiddens, cells, tanh_cells}, grad,
                           of_hidden, of_cell);
         return std::tuple(at::cat({of.of_input.t(), of.of_hidden.t()}), of_bias, of.x,
                           of.first_hidden, of.first_cell);
       });

// The same with two weights, for npu_lstm_cell. The gradient's tensors may lack the axis of time.
LEGACY(DynamicRNNV2, "direction gate_order", kLegacyRecurrent,
       [](In x, In of_input, In of_hidden, Opt bias, Opt mask, In hidden, In cell, Out, Out, Out,
          Out, Out, Out, Out, Out, Text direction, Text order) {
         return legacyForward(
             legacyRun(x, of_input, of_hidden, hidden, cell, mask, direction, order), bias);
       });
LEGACY(DynamicRNNV2Grad, "direction gate_order", kLegacyRecurrent,
       [](In x, In of_input, In of_hidden, In, In hidden, In cell, In hiddens, In cells, In grad,
          In of_last_hidden, In of_last_cell, In inputs, In candidates, In forgets, In outputs,
          In tanh_cells, Opt mask, Opt, Opt, Opt, Opt, Out, Out, Out, Out, Out, Out, Text direction,
          Text order) {
         const auto timed = [](In each) { return each.dim() == 2 ? each.unsqueeze(0) : each; };
         const auto [of, of_bias] =
             legacyRun(timed(x), of_input, of_hidden, hidden, cell, mask, direction, order)
                 .backward({inputs, candidates, forgets, outputs, timed(hiddens), timed(cells),
                            tanh_cells},
                           grad, of_last_hidden, of_last_cell);
         return std::tuple(of.of_input.t(), of.of_hidden.t(), of_bias, of.x.view_as(x),
                           of.first_hidden, of.first_cell);
       });

// CANN has no aclnn operator for the GRU before 9.2. The last result is the hidden state's share in
// the candidate, before the reset gate.
LEGACY(DynamicGRUV2, "direction gate_order", kLegacyRecurrent,
       [](In x, In of_input, In of_hidden, In input_bias, In hidden_bias, Opt lengths, In first,
          Out out, Out hiddens, Out updates, Out resets, Out candidates, Out shares, Text direction,
          Text order) {
         checkGru(lengths, direction, order);
         for (int64_t t = 0; t < x.size(0); ++t) {
           const Tensor before = t ? hiddens[t - 1] : first;
           const Tensors from_input = input_bias.addmm(x[t], of_input).chunk(3, 1),
                         from_hidden = hidden_bias.addmm(before, of_hidden).chunk(3, 1);
           assign(resets[t], (from_input[0] + from_hidden[0]).sigmoid());
           assign(updates[t], (from_input[1] + from_hidden[1]).sigmoid());
           assign(shares[t], from_hidden[2]);
           assign(candidates[t], (from_input[2] + resets[t] * shares[t]).tanh());
           assign(hiddens[t], candidates[t].lerp(before, updates[t]));
         }
         assign(out, hiddens);
       });
LEGACY(DynamicGRUV2Grad, "direction gate_order", kLegacyRecurrent,
       [](In x, In of_input, In of_hidden, In, In first, In hiddens, In grad, In of_last,
          In updates, In resets, In candidates, In shares, Opt lengths, Opt, Out, Out, Out, Out,
          Out, Out, Text direction, Text order) {
         checkGru(lengths, direction, order);
         const Tensor before = at::cat({first.unsqueeze(0), hiddens.slice(0, 0, -1)});
         const Tensor by_input = x.new_empty({x.size(0), x.size(1), of_input.size(1)}),
                      by_hidden = at::zeros_like(by_input);
         Tensor of_state = of_last;
         for (int64_t t = x.size(0) - 1; t >= 0; --t) {
           const Tensor total = of_state + grad[t];
           const Tensor candidate = at::tanh_backward(total * (1 - updates[t]), candidates[t]);
           const Tensor update =
               at::sigmoid_backward(total * (before[t] - candidates[t]), updates[t]);
           const Tensor reset = at::sigmoid_backward(candidate * shares[t], resets[t]);
           assign(by_input[t], at::cat({reset, update, candidate}, 1));
           assign(by_hidden[t], at::cat({reset, update, candidate * resets[t]}, 1));
           of_state = total * updates[t] + by_hidden[t].mm(of_hidden.t());
         }
         const auto summed = [](In from, In to) {
           return from.flatten(0, 1).t().mm(to.flatten(0, 1));
         };
         return std::tuple(summed(x, by_input), summed(before, by_hidden), by_input.sum({0, 1}),
                           by_hidden.sum({0, 1}), by_input.matmul(of_input.t()), of_state);
       });

}  // namespace emulator
