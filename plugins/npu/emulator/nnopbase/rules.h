// Checks of shapes and formats that phase one makes. An operator without one has its outputs'
// shapes checked when its kernel runs.
#pragma once

#include "nnopbase/operator.h"

namespace emulator {

// The status of a refusal that comes from a kernel's tiling, after the checks of phase one itself.
Status byTiling(const Call& call);

// The outputs have the shape that the inputs broadcast to.
void broadcasts(const Call& call);
// They broadcast, and the output's dtype is of no lower kind than an input's.
void promotes(const Call& call);
// The first tensor promotes with the number after it. The wide unsigned types promote with no other
// real type.
void promotesWithNumber(const Call& call);
// All tensors have one shape.
void sameShape(const Call& call);
// The outputs have the first tensor's shape, reduced over the first integer or array argument,
// whose axes stay if the first bool says so.
void reduces(const Call& call);
// The first two tensors multiply, as torch.matmul's do, to the shape of the third.
void multiplies(const Call& call);
// The first tensor is labelled NCL, NCHW or NCDHW, by its rank.
void namedFormat(const Call& call);
// Lists have equal lengths and one dtype, and their members match in shape.
void parallelLists(const Call& call);

}  // namespace emulator
