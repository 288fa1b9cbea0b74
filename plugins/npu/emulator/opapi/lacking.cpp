// Operators of CANN's that are not emulated, and that torch_npu calls without asking whether they
// exist. Without an entry here, its error would blame the installation.
#include "runtime/api.h"

namespace emulator {

static Status lacks(const char* name) {
  return api(name, [] { fail(kNotEmulated, "CANN has this operator, but the emulator lacks it"); });
}

// They read no argument, so one prototype serves them all.
#define LACKS(name)                                                            \
  ACL_API int aclnn##name##GetWorkspaceSize() { return lacks("aclnn" #name); } \
  ACL_API int aclnn##name() { return lacks("aclnn" #name); }

LACKS(AddLora)
LACKS(AddRmsNormCast)
LACKS(AdvanceStep)
LACKS(AdvanceStepV2)
LACKS(AllGatherMatmul)
LACKS(DequantBias)
LACKS(FFNV2)
LACKS(FakeQuantPerChannelAffineCachemask)
LACKS(FakeQuantPerTensorAffineCachemask)
LACKS(FlashAttentionUnpaddingScoreGradV2)
LACKS(FlashAttentionUnpaddingScoreGradV3)
LACKS(FlashAttentionVarLenScoreV2)
LACKS(FlashAttentionVarLenScoreV3)
LACKS(FusedCrossEntropyLossWithMaxSum)
LACKS(FusedLinearCrossEntropyLossGrad)
LACKS(FusedLinearOnlineMaxSum)
LACKS(FusedQuantMatmul)
LACKS(FusedQuantMatmulWeightNz)
LACKS(GeluMul)
LACKS(GroupNormSilu)
LACKS(GroupNormSwishGrad)
LACKS(GroupQuant)
LACKS(GroupedMatmulAdd)
LACKS(GroupedMatmulFinalizeRoutingWeightNz)
LACKS(HansDecode)
LACKS(HansEncode)
LACKS(InplaceAddRmsNorm)
LACKS(InplaceQuantScatter)
LACKS(MaskedSoftmaxWithRelPosBias)
LACKS(MatmulAllReduce)
LACKS(MatmulAllReduceV2)
LACKS(MatmulReduceScatter)
LACKS(MlaPrologV2WeightNz)
LACKS(MlaPrologV3WeightNz)
LACKS(MoeDistributeCombine)
LACKS(MoeDistributeCombineV2)
LACKS(MoeDistributeDispatch)
LACKS(MoeDistributeDispatchV2)
LACKS(MoeReRouting)
LACKS(MoeTokenPermuteWithRoutingMap)
LACKS(MoeTokenPermuteWithRoutingMapGrad)
LACKS(MoeTokenUnpermuteWithRoutingMap)
LACKS(MoeTokenUnpermuteWithRoutingMapGrad)
LACKS(NsaCompress)
LACKS(NsaCompressAttention)
LACKS(NsaCompressAttentionInfer)
LACKS(NsaCompressGrad)
LACKS(NsaCompressWithCache)
LACKS(NsaSelectedAttention)
LACKS(NsaSelectedAttentionGrad)
LACKS(NsaSelectedAttentionInfer)
LACKS(QuantMatmulAllReduce)
LACKS(QuantMatmulAllReduceV2)
LACKS(QuantMatmulAllReduceV3)
LACKS(QuantMatmulReduceSumWeightNz)
LACKS(RotateQuant)
LACKS(ScatterList)
LACKS(TopKTopPSample)

}  // namespace emulator
