// Transposition at about the speed of a copy, which ATen's element-by-element loop is far from.
#pragma once

#include <cstdint>

namespace emulator {

struct Matrix {
  char* first;
  int64_t row_stride;  // in items
};

// `from` has the rows and columns.
void transpose(Matrix to, Matrix from, int64_t rows, int64_t columns, int64_t item_size);

}  // namespace emulator
