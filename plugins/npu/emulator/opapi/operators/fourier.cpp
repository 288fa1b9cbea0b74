// The short-time Fourier transform. torch_npu builds the others from matrix products.
#include <ATen/ops/stft.h>
#include <ATen/ops/view_as_real.h>

#include "opapi/kernel.h"

namespace emulator {
namespace {

void suitsStft(const Call& call) {
  const auto number = [&](size_t argument) { return call.arguments[argument].word.integer; };
  const Layout& signal = call.tensor(0);
  const int64_t size = number(3), hop = number(4), window = number(5), length = signal.shape.back();
  const bool one_sided = number(7);
  require(signal.format == kND, kRefused, "the signal must be in format ND");
  require(0 < window && window <= size && size <= length && hop > 0, kRefused,
          "the window must fit a frame, a frame the signal, and the hop be positive");
  require(!one_sided || !(only(signal.dtype) & COMPLEX), kRefused,
          "a complex signal has both sides");
  agree::withShape(call, {1}, {window});
  Shape shape(signal.shape.begin(), signal.shape.end() - 1);
  shape.insert(shape.end(), {one_sided ? size / 2 + 1 : size, (length - size) / hop + 1});
  if (!number(8)) shape.push_back(2);
  agree::withShape(call, {2}, shape);
}

}  // namespace

// It uploads its matrix of factors.
ACL_PREFIXED(
    acl, Stft,
    takes({F32 | F64 | COMPLEX}).rank(1, 2).once().check(suitsStft).check(agree::inDtype<0, 1>),
    [](In x, Opt window, Out, int64_t size, int64_t hop, int64_t window_size, bool normalized,
       bool one_sided, bool as_complex) {
      const Tensor frames =
          at::stft(x, size, hop, window_size, window, normalized, one_sided, true);
      return as_complex ? frames : at::view_as_real(frames);
    });

}  // namespace emulator
