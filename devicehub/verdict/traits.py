"""The one table of what is peculiar to some operators.

A trait is a set of patterns for names. An operator ("aten::linalg_svd.U") and a subject of the
suite ("linalg.svd") are both looked up by their short name ("linalg_svd").
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from devicehub.verdict import portable


def short_name(name: str) -> str:
    if "::" in name:
        name = name.partition(".")[0].removeprefix("aten::")
    return name.removeprefix("nn.functional.").replace(".", "_")


class Trait:
    """Use it as ``name in TRAIT``, or ``TRAIT.get(name)`` where the patterns have values."""

    def __init__(self, patterns: str | Mapping[str, Any]) -> None:
        values = {patterns: True} if isinstance(patterns, str) else patterns

        @functools.cache
        def get(name: str) -> Any:
            short = short_name(name)
            return next((v for pattern, v in values.items() if re.fullmatch(pattern, short)), None)

        self.get = get

    def __contains__(self, name: str) -> bool:
        return self.get(name) is not None


# What kind of work it does

#: It computes nothing, or its results can hold memory that nothing has written.
NO_VALUES = Trait(
    r"_?(new_)?empty\w*|_?resize\w*|set_|_unsafe_view|record_stream|_pin_memory|from_file"
    r"|_efficientzerotensor|_sparse_\w*tensor\w*|_n?nz|_coalesced_|(prim|profiler)::.*"
    r"|_c10d_functional::(wait_tensor|_wrap_tensor_autograd)"
)
RETURNS_A_NUMBER = Trait(r"_local_scalar_dense|equal|allclose")
#: A second run of it would wait for the other processes.
COLLECTIVE = Trait(r"\w*(c10d|symm_mem|dtensor)\w*::.*")
#: It calls one of the collectives of ``c10d``, which are the ones that parity knows.
WRAPS_A_COLLECTIVE = Trait(r"_c10d_functional::(all_|reduce_|broadcast)\w*")
#: A run on the CPU skips it, where it only moves data, or has another layout.
TRANSFER = Trait(r"_to_copy|copy_|clone|_local_scalar_dense")
#: Each element of the result comes from one of each operand, though torch has no tag that says so.
POINTWISE = Trait(r"_foreach_(?!norm|max|powsum)\w+|_to_copy|copy_|cat|fill_")
#: It does the same to each position of its lists.
OVER_LISTS = Trait(r"_(foreach|fused|amp_foreach)_\w*")
#: Each element's sum runs over all dimensions but the channels.
SUMS_AROUND_CHANNELS = Trait(r"\w*(convolution|batch_norm)\w*")
#: It only adds up, so in half precision its errors are those of the final rounding.
ONLY_SUMS = Trait(r"(nan)?sum|mean|b?mm|mv|dot")
#: Its sums are of positive terms, so even its smallest results have all their digits.
NEVER_CANCELS = Trait(r"_?(safe_)?softmax")
#: It subtracts a mean or a maximum, so a large one must not matter.
CENTRES = Trait(
    r"(native_)?(layer|group|batch|instance)_norm|(var|std)(_mean)?(_unbiased)?|(log_)?softmax"
    r"|logsumexp|cross_entropy|cov|corrcoef|nn_(Layer|Group|Batch|Instance)Norm(\dd)?"
)
#: Its derivative jumps at some whole number.
KINKED = Trait(
    r"(smooth_)?l1_loss|huber_loss|prelu|leaky_relu|hard\w+|\w*shrink|linalg_vector_norm"
)
#: Common in training, so even the quick suite is thorough with it in half precision.
TRAINS = Trait(
    r"add|sub|mul|div_no_rounding_mode|r?sqrt|exp|log|lerp|addc(div|mul)|sum|mean|cat|(add|b)?mm"
    r"|index_select|gelu|silu|relu|elu|tanh|sigmoid|(log_)?softmax|(layer|group|batch|rms)_norm"
    r"|embedding|conv[12]d|nll_loss|mse_loss|(max|avg|adaptive_avg)_pool2d"
    r"|to|scaled_dot_product_attention"
)
#: The switch of ``torch.backends`` that lets it round float32 inputs.
PRECISION_SWITCH = Trait(
    {
        r"_?(add|badd|addb|b)?mm_?|_addmm_activation|(add)?mv_?|matmul\w*|linear\w*"
        r"|_scaled_dot_product\w+|_native_multi_head_attention"
        r"|_transformer_encoder_layer_fwd": "matmul",
        r"\w*conv(olution|_transpose|_depthwise|\dd)\w*": "conv",
    }
)
#: Its random values are independent, or nearly.
DRAWS_INDEPENDENTLY = Trait(
    r"rand(n|int|perm)?(_like)?|native_dropout"
    r"|(random|uniform|(log_)?normal|bernoulli|exponential|geometric|cauchy)_?"
)
#: So are these, but in half precision the CPU is no guide to them.
DRAWS_FROM_A_LAW = Trait(r"multinomial|poisson|binomial|_standard_gamma")
#: A program on the CPU draws just what this operator draws there. Attention's dropout does not.
DRAWS_AS_ON_THE_CPU = Trait(
    r"rand(n|int|perm)?(_like)?|native_dropout|multinomial|poisson|binomial|_standard_gamma"
    r"|(random|uniform|(log_)?normal|bernoulli|exponential|geometric|cauchy)_?|_sample_dirichlet"
)

# How exact its results must be. Any other operator gets the judge's full allowance.

#: It moves or converts values, so even the sign of a zero is fixed.
MOVES = Trait(
    r"(_foreach_)?(clone|copy|zero)_?|_to_copy|to|type_as|contiguous|half|bfloat16|float|double"
    r"|cat|stack|[hvd]stack|flip(lr|ud)?|roll|rot90|repeat(_interleave)?|tile|tri[lu]_?|where|take"
    r"|index(_select|_copy_?|_fill_?)?|__getitem__|gather|take_along_dim|embedding|fill_?"
    r"|masked_(fill_?|select|scatter_?)|constant_pad_nd|(reflection|replication)_pad\dd|pad_\w+"
    r"|(slice|select|diagonal)_(scatter|backward)|diag(_embed|flat)?|pixel_(un)?shuffle|im2col"
    r"|\w+_copy|channel_shuffle|block_diag|full(_like)?|copysign_?"
)
#: It compares values, or picks one of them. Zeros of either sign are equal.
COMPARES = Trait(
    r"(_foreach_)?(eq|ne|lt|le|gt|ge|neg|abs|sign|floor|ceil|trunc|round|frac|relu6?|threshold"
    r"|hardtanh|clamp(_min|_max)?|clip|maximum|minimum)_?|f?(max|min)|amax|amin|aminmax|cummax"
    r"|cummin|m?sort|topk|kthvalue|(nan)?median|mode|heaviside|(threshold|hardtanh)_backward"
    r"|(adaptive_)?max_pool\dd(_with_indices)?"
)
#: It is one operation of IEEE 754, unless an argument such as ``alpha`` adds another.
ROUNDS_ONCE = Trait(r"(_foreach_)?(add|r?sub|mul|div|true_divide|sqrt|reciprocal)_?|square_?")

# Where it has more than one right answer

#: It returns indices last: the position of its argument ``dim``, and that argument's default.
SELECTS = Trait(
    {
        r"argmax|argmin|max|min|median|nanmedian": (1, None),
        r"sort|argsort|mode|cummax|cummin": (1, -1),
        r"topk|kthvalue": (2, -1),
    }
)
#: Rounding a coordinate can move it into the next cell.
SAMPLES_A_GRID = Trait(r".*grid_sample.*")
#: The results that are fixed only up to the sign or phase of each vector.
UP_TO_SIGN = Trait({r"(_?linalg_)?svd": (0, 2), r"_?linalg_eigh": (1,), r"(linalg_)?qr": (0, 1)})
#: torch does not say which write wins when an index is repeated. The argument that has the values.
RACING_WRITES = Trait(
    {r"_?index_put(_impl)?_?": "values", r"scatter_?": "src", r"(index_copy|put)_?": "source"}
)
#: How many leading results are public. The rest are saved for backward, in the device's own way.
PUBLIC_RESULTS = Trait(
    {
        r"_scaled_dot_product_\w+(?<!backward)|(native|_native|cudnn|miopen|)_batch_norm"
        r"(_legit|_legit_no_training|_with_update|_no_update)?|_embedding_bag(_forward_only)?"
        r"|_ctc_loss|log_sigmoid_forward|multilabel_margin_loss_forward|_thnn_fused_gru_cell"
        r"|_linalg_(solve_ex|det)": 1,
        r"_thnn_fused_lstm_cell|_linalg_slogdet": 2,
        r"_scaled_dot_product_\w+_backward|mkldnn_rnn_layer": 3,
    }
)
#: It takes what its forward call saved, which the CPU's form of it computes afresh.
TRUSTS_FORWARD = Trait(
    r"_scaled_dot_product_\w+_backward|(native_|cudnn_|miopen_)?batch_norm_backward"
    r"|\w+::\w*attention_(grad|backward)\w*"
)
#: Its statistics are half precision on the CPU and float32 elsewhere.
FREE_STATISTICS = Trait(r"native_(layer|group)_norm|_fused_rms_norm|_weight_norm_interface")
#: Devices each have their own, so it is judged by a form that any device understands.
PORTABLE_FORM = Trait(
    {
        r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*": portable.attention,
        r"(cudnn|miopen)_batch_norm": portable.batch_norm,
        r"(native_|cudnn_|miopen_)?batch_norm_backward": portable.batch_norm_backward,
        r"matmul_backward": portable.matmul_backward,
        r"linear_backward": portable.linear_backward,
        r"_softmax": portable.softmax,
        r"_log_softmax": portable.log_softmax,
        r"log_sigmoid_backward": portable.log_sigmoid_backward,
        r"_thnn_fused_lstm_cell": portable.lstm_cell,
        r"_thnn_fused_lstm_cell_backward_impl": portable.lstm_cell_backward,
        r"_thnn_fused_gru_cell": portable.gru_cell,
    }
)

# What may not be changed in its arguments, when the suite varies a sample or parity shrinks a call

NEEDS_DISTINCT_INDICES = Trait(
    r"scatter|put|index_(put|copy)|_unsafe_masked_index_put.*|.*max_unpool.*"
)
#: NaN has no integer, and no place in a sorted sequence.
NEEDS_NUMBERS = Trait(
    r"byte|char|short|int|long|to|searchsorted|bucketize|histogram(dd)?|histc|mode|(lin|log)space.*"
)
#: LAPACK promises nothing for NaN, nor for the singular matrices that repeated rows make.
NEEDS_SOUND_MATRICES = Trait(
    r"linalg_(?!vecdot|cross|vector_norm|diagonal|vander|multi_dot).*|(svd|pca)_lowrank|svd|qr"
    r"|(cholesky|lu)(_.*)?|geqrf|ormqr|triangular_solve|pinverse|logdet|matrix_exp|norm_nuc"
)
FLATTENS_TO_A_MATRIX = Trait(r"linalg_tensor(solve|inv)")
#: A NaN belongs in every result, and which of them an algorithm happens to spare is its own affair.
SPREADS_NAN = Trait(r"fft_\w*fft[2n]?|i?stft")
#: The CPU's kernel ignores the stride of concatenated targets, and follows a guard as an index.
NEEDS_DENSE_INTEGERS = Trait(r"(?i).*ctc_?loss")
#: The CPU's kernel takes the last stride for 1, which torch's public function sees to.
NEEDS_DENSE_ROWS = Trait(r".*flash_attention_for_cpu")
#: Time grows with the square of the rows, though the result does not.
QUADRATIC = Trait(
    r".*(attention|ctc_loss|index_fill|linear_cross_entropy|multilabel_margin|lowrank).*"
)
#: The CPU's kernel trusts its operands' shapes, and reads or returns stray memory for other ones.
TRUSTS_SHAPES = Trait(r"(?i)_segment_reduce.*|lu_unpack|.*multi_?(label)?_?margin_?loss")
#: Its kernels trust indices or workspaces to fit their sizes, and may crash otherwise.
TRUSTS_INDICES = Trait(
    r".*(embedding_bag|rnn|ctc|sparse|segment|unsafe|unpool|(?<![a-z])lu_|ldl|as_strided).*"
)
#: Its integer operands point into its other operands.
TAKES_INDICES = Trait(r".*(embedding|loss|gather|scatter|index|take|put).*")
#: The sizes of its planes follow from one another.
POOL_BACKWARD = Trait(r".*pool.*backward.*")
