"""What the summary of CANN's documents lacks, as read in ops-transformer's and ops-nn's own."""

TYPES = {"T": "aclTensor*", "L": "aclTensorList*", "A": "aclIntArray*", "I": "int64_t"}
HALVES = ["FLOAT16", "BFLOAT16"]
DTYPES = {
    "half": HALVES,
    "float": [*HALVES, "FLOAT"],
    "cache": [*HALVES, "INT8"],
    "f32": ["FLOAT"],
    "i32": ["INT32"],
    "index": ["INT32", "INT64"],
}
#: The first release, and each parameter as TYPE, TYPE:DTYPES or TYPE:DTYPES:MOST_DIMENSIONS.
OPERATORS = {
    "AttentionUpdate": ("8.5", "L:f32:1 L:float:2 I T:float:2 T:f32:1"),
    "ChunkGatedDeltaRule": ("9.1", "T T T T T T T float T T"),
    "GatherPaKvCache": (
        "8.5",
        "T:cache:4 T:cache:4 T:i32:2 T:i32:1 T:cache:3 T:cache:3 T:i32:1 char* bool",
    ),
    "GroupedMatmulSwigluQuantV2": ("8.5", "T L L L T T T T I I I I A T T"),
    "GroupedMatmulSwigluQuantWeightNzV2": ("8.5", "T L L L T T T T I I I I A T T"),
    "KvRmsNormRopeCache": ("8.5", "T T T T T T T T T T T double char* bool T T"),
    "LightningIndexer": (
        "8.5",
        "T:half:4 T:half:4 T:float T:i32 T:i32 T:i32 char* char* I I I I bool T:i32 T:half",
    ),
    "MoeComputeExpertTokens": ("8.5", "T I T"),
    "MoeGatingTopKSoftmax": ("8.5", "T T I T T T"),
    "MoeInitRouting": ("8.5", "T T T I T T T"),
    "RopeWithSinCosCacheV2": ("9.0", "T T T T A I bool I T T"),
    "ScatterPaKvCache": (
        "8.5",
        "T:cache T:cache:5 T:index T:cache T:cache:5 T:index T:index T:index char* char* A A",
    ),
    "SparseFlashAttention": (
        "8.5",
        "T:half:4 T:half:4 T:half:4 T:i32 T:i32 T:i32 T:i32 T:half T:half double I char* char*"
        " I I I I bool T:half T:f32 T:f32",
    ),
}
#: The summary has these from a table of parameters, which the same document's constraints overrule.
MOST_DIMENSIONS = {
    "aclnnFusedInferAttentionScoreV3": {
        "key": 5,
        "value": 5,
        "blockTableOptional": 2,
        "queryRopeOptional": 4,
        "keyRopeOptional": 5,
        "keyAntiquantScaleOptional": 4,
        "valueAntiquantScaleOptional": 4,
    },
    # As torch_npu passes it with a capacity for each expert. An older CANN refuses that mode.
    "aclnnMoeInitRoutingV3": {"expandedXOut": 3},
}


def entry(release, parameters):
    """In the summary's form."""
    found = {"params": [], "dtypes": {}, "max_dims": {}, "a2": True, "seen_in": release}
    for position, parameter in enumerate(parameters.split()):
        name, (kind, dtypes, rank) = f"parameter {position}", [*parameter.split(":"), "", ""][:3]
        found["params"].append((TYPES.get(kind, kind), name))
        if dtypes:
            found["dtypes"][name] = DTYPES[dtypes]
        if rank:
            found["max_dims"][name] = int(rank)
    return found


def completed(summary):
    for name, ranks in MOST_DIMENSIONS.items():
        summary[name]["max_dims"] |= ranks
    # Its document repeats the row above. The operator's definition takes only these.
    summary["aclnnDynamicQuantV2"]["dtypes"]["groupIndexOptional"] = ["INT32"]
    return {f"aclnn{name}": entry(*row) for name, row in OPERATORS.items()} | summary
