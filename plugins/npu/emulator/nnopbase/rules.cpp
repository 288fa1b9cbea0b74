#include "nnopbase/rules.h"

#include <algorithm>

namespace emulator {
namespace {

template <class Visit>
void eachTensor(const Call& call, Visit visit) {
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    for (const int index : call.arguments[i].tensors) {
      if (index != Argument::kAbsent) visit(call.tensors[index], call.op->parameters[i].role);
    }
  }
}

void requireOutputs(const Call& call, const Shape& shape) {
  eachTensor(call, [&](const Layout& tensor, Role role) {
    require(role == Role::kRead || tensor.shape == shape, kRefused, "the output has shape ",
            tensor.shape, ", not ", shape);
  });
}

Shape broadcast(Shape a, Shape b) {
  if (a.size() < b.size()) std::swap(a, b);
  Shape result = a;
  auto size = result.end() - b.size();
  for (const int64_t other : b) {
    require(*size == other || *size == 1 || other == 1, kRefused, "shapes ", a, " and ", b,
            " do not broadcast");
    if (other != 1) *size = other;
    ++size;
  }
  return result;
}

const Argument& first(const Call& call, std::initializer_list<Kind> kinds) {
  const auto parameters = call.op->parameters;
  const auto found = std::ranges::find_first_of(parameters, kinds, {}, &Parameter::kind);
  return call.arguments[found - parameters.begin()];
}

}  // namespace

Status byTiling(const Call& call) {
  return call.op->limits.isGenerated() ? kGeneratedTilingRefused : kTilingRefused;
}

void broadcasts(const Call& call) {
  Shape shape;
  eachTensor(call, [&](const Layout& tensor, Role role) {
    if (role != Role::kWritten) shape = broadcast(shape, tensor.shape);
  });
  requireOutputs(call, shape);
}

void promotes(const Call& call) {
  const auto kind = [](const Layout& tensor) {
    const Dtypes dtype = only(tensor.dtype);
    return dtype & (COMPLEX | C32) ? 3 : dtype & (FLOATS | F64) ? 2 : dtype != BOOL;
  };
  const Layout& output = call.op->output_position < 0 ? call.tensors.back() : call.tensors.front();
  for (const Layout& tensor : call.tensors) {
    require(kind(tensor) <= kind(output), kRefused, "result type ", nameOf(tensor.dtype),
            " can't be cast to the desired output type ", nameOf(output.dtype));
  }
  broadcasts(call);
}

void promotesWithNumber(const Call& call) {
  const DataType tensor = call.tensors[0].dtype, number = call.arguments[1].numbers[0].dtype;
  const Dtypes both = only(tensor) | only(number);
  require(tensor == number || !(both & WIDE_UINTS) || both & COMPLEX, kRefused, nameOf(tensor),
          " and ", nameOf(number), " have no common dtype");
}

void sameShape(const Call& call) {
  for (const Layout& tensor : call.tensors) {
    require(tensor.shape == call.tensors[0].shape, kRefused, "shapes ", call.tensors[0].shape,
            " and ", tensor.shape, " differ");
  }
}

void reduces(const Call& call) {
  const Layout& input = call.tensors[0];
  const Argument& dims = first(call, {Kind::kIntArray, Kind::kInt64});
  const bool single = call.op->parameters[&dims - call.arguments.data()].kind == Kind::kInt64;
  const Shape axes = single ? Shape{dims.word.integer} : dims.integers;
  const int64_t rank = std::max<int64_t>(input.rank(), 1);
  std::vector<bool> reduced(rank, axes.empty());
  for (const int64_t axis : axes) {
    require(-rank <= axis && axis < rank, kRefused, input.shape, " has no axis ", axis);
    require(!reduced[(axis + rank) % rank], kRefused, "axis ", axis, " appears twice");
    reduced[(axis + rank) % rank] = true;
  }
  const bool keep = first(call, {Kind::kBool}).word.integer;
  Shape shape;
  for (int64_t axis = 0; axis < input.rank(); ++axis) {
    if (keep || !reduced[axis]) shape.push_back(reduced[axis] ? 1 : input.shape[axis]);
  }
  requireOutputs(call, shape);
}

void multiplies(const Call& call) {
  const Shape &a = call.tensors[0].shape, &b = call.tensors[1].shape;
  require(!a.empty() && !b.empty() && a.back() == b[b.size() - std::min<size_t>(b.size(), 2)],
          kRefused, "shapes ", a, " and ", b, " do not multiply");
  const auto batch = [](const Shape& shape) {
    return Shape(shape.begin(), shape.end() - std::min<size_t>(shape.size(), 2));
  };
  Shape shape = broadcast(batch(a), batch(b));
  if (a.size() > 1) shape.push_back(a[a.size() - 2]);
  if (b.size() > 1) shape.push_back(b.back());
  requireOutputs(call, shape);
}

void namedFormat(const Call& call) {
  const Layout& input = call.tensors[0];
  const Format expected = input.rank() == 3 ? kNCL : input.rank() == 4 ? kNCHW : kNCDHW;
  require(input.format == expected, kRefused, "the input must be in format ", nameOf(expected),
          ", not ", nameOf(input.format));
}

void parallelLists(const Call& call) {
  const auto& model = first(call, {Kind::kTensorList}).tensors;
  require(!model.empty(), kRefused, "the list is empty");
  for (size_t i = 0; i < call.arguments.size(); ++i) {
    const Argument& argument = call.arguments[i];
    const Kind kind = call.op->parameters[i].kind;
    if (kind != Kind::kTensorList && kind != Kind::kScalarList) continue;
    require(argument.tensors.size() + argument.numbers.size() == model.size(), kRefused,
            "the lists differ in length");
    for (size_t member = 0; member < argument.tensors.size(); ++member) {
      const Layout& tensor = call.tensors[argument.tensors[member]];
      require(tensor.dtype == call.tensors[model[0]].dtype, kRefused, "the dtypes differ");
      require(tensor.shape == call.tensors[model[member]].shape, kRefused, "member ", member,
              " differs in shape between the lists");
    }
  }
}

}  // namespace emulator
