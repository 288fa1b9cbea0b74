// The aclnn operators that several groups of kernels build on.
#pragma once

#include "aclnn.h"

namespace npu {

constexpr Dtypes kOrdered = kReals | only(DH_UINT16);

inline const auto InplaceCopy = aclnn<Ref, Aux>("InplaceCopy", kAll | kWideUnsigned);
// The wide unsigned types promote with none of the numbers that we pass.
inline const auto InplaceFillScalar = aclnn<Ref, Scalar>("InplaceFillScalar", kAll);
inline const auto InplaceMaskedFillScalar =
    aclnn<Ref, Aux, Scalar>("InplaceMaskedFillScalar", kCoreFloats | kI8 | kIndices | kBool);

inline const auto Arange = aclnn<Scalar, Scalar, Scalar, Out>("Arange", kFloats | kIndices);
inline const auto Add = aclnn<In, In, Scalar, Out>("Add", kAll);
inline const auto Adds = aclnn<In, Scalar, Scalar, Out>("Adds", kAll);
inline const auto Mul = aclnn<In, In, Out>("Mul", kAll);
inline const auto Muls = aclnn<In, Scalar, Out>("Muls", kAll);
inline const auto Abs = aclnn<In, Out>("Abs", kReals | kC64);
inline const auto Exp = aclnn<In, Out>("Exp", kFloats | kComplex);
inline const auto Log1p = aclnn<In, Out>("Log1p", kFloats);
inline const auto Log = aclnn<In, Out>("Log", kFloats | kComplex);
inline const auto Sqrt = aclnn<In, Out>("Sqrt", kFloats | kComplex);
inline const auto Rsqrt = aclnn<In, Out>("Rsqrt", kFloats | kComplex);
inline const auto PowTensorScalar = aclnn<In, Scalar, Out>("PowTensorScalar", kAll);
inline const auto ClampMin = aclnn<In, Scalar, Out>("ClampMin", kNumbers);
inline const auto EqScalar = aclnn<In, Scalar, AuxOut>("EqScalar", kAll);
inline const auto NeScalar = aclnn<In, Scalar, AuxOut>("NeScalar", kAll);
inline const auto NeTensor = aclnn<In, In, AuxOut>("NeTensor", kAll);
inline const auto LtTensor = aclnn<In, In, AuxOut>("LtTensor", kOrdered);
inline const auto LogicalOr = aclnn<In, In, AuxOut>("LogicalOr", kAll);
inline const auto SWhere = aclnn<Aux, In, In, Out>("SWhere", kAll | kWideUnsigned);
inline const auto Triu = aclnn<In, Int, Out>("Triu", kReals | kWideUnsigned);
inline const auto All = aclnn<In, Axes, Flag, AuxOut>("All", kReals);
inline const auto ReduceSum = aclnn<In, Axes, Flag, OutDtype, Out>("ReduceSum", kAll);

}  // namespace npu
