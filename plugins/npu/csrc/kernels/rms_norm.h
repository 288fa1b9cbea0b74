// RMS normalization serves both torch's operator and torch_npu's.
#pragma once

#include "aclnn.h"

namespace npu {

inline const auto RmsNorm = aclnn<In, Aux, Double, Out, AuxOut>("RmsNorm", kCoreFloats).generated();
inline const auto RmsNormGrad =
    aclnn<In, In, Aux, Aux, Out, AuxOut>("RmsNormGrad", kCoreFloats).generated();

}  // namespace npu
