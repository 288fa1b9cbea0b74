"""Cases for the overloads that none of torch's samples reaches. Each runs on both sides."""

import copy
import functools

import torch
import torch.nn.functional as F
from decompositions.comparing import with_gradients
from torch import nn
from witness.programs import batch_norm_in_steps

from devicehub import formats
from devicehub.suite.samples.sample import Sample

aten = torch.ops.aten


def free(*shape):
    return torch.randn(shape)


def gradients(function):
    """With the gradients of all floating-point arguments."""

    def run(*args):
        args = [
            x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x
            for x in args
        ]
        return with_gradients(function)(*args)

    return run


def on_its_device(module, gradient=True):
    def run(x, *args, **kwargs):
        with torch.set_grad_enabled(gradient):
            return copy.deepcopy(module).to(x)(x, *args, **kwargs)

    return gradients(run) if gradient else run


def batch_norm_backward(grad, x, weight):
    _, mean, invstd = aten._native_batch_norm_legit.no_stats(x, weight, weight, True, 0.1, 1e-5)
    rest = True, 1e-5, [True] * 3, x.new_empty(0, dtype=torch.uint8)
    return aten.batch_norm_backward(grad, x, weight, None, None, mean, invstd, *rest)


def rms_norm_backward(grad, x, weight):
    if x.is_cpu:
        inputs = [each.detach().requires_grad_() for each in (x, weight)]
        return torch.autograd.grad(F.rms_norm(inputs[0], [6], inputs[1], 0.1), inputs, grad)
    rstd = (x.square().mean(-1, True) + 0.1).rsqrt()
    return aten._fused_rms_norm_backward(grad, x, [6], rstd, weight, [True, True])


def ctc_loss(scores, targets, *lengths):
    loss, alpha = aten._ctc_loss(scores.log_softmax(2), targets, *lengths)
    return loss, aten._ctc_loss_backward(
        loss * 0 + 1, scores.log_softmax(2), targets, *lengths, loss, alpha, 0
    )


def adagrad(rate, *tensors):
    options = {"lr_decay": 0.1, "weight_decay": 0.1, "eps": 1e-8, "maximize": False}
    overload = (
        aten._fused_adagrad_.tensor_lr if torch.is_tensor(rate) else aten._fused_adagrad_.default
    )
    overload(*([each] for each in tensors), lr=rate, **options)


def running_minimum(x):
    values, indices = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)
    aten._cummin_helper(x, values, indices, 1)
    return values, indices


def repacked(x):
    return x + 0 if x.device.type != "npu" else formats.cast(x, 29) + 0


def calls():
    torch.default_generator.manual_seed(0)
    whole, places = torch.randint(1, 6, (4, 5)), torch.stack([torch.randperm(5) for _ in range(4)])
    image, rows = free(2, 3, 6, 6), torch.tensor([0, 0, 1, 3, 3])
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    padding = torch.arange(5) >= torch.tensor([[3], [5]])
    targets, lengths = torch.randint(1, 5, (2, 3)), ([6, 6], [3, 3])
    bytes_ = torch.randint(-9, 9, (17, 8)).char(), torch.randint(-9, 9, (8, 8)).char()
    scalers = torch.tensor(0.0), torch.tensor(0.5)
    written = [
        (aten.__lshift__, whole, whole.flip(0)),
        (aten.__rshift__, whole * 99, whole.flip(0)),
        (aten._add_relu, free(4, 5), free(4, 5)),
        (aten._addmm_activation, free(5), free(4, 3), free(3, 5)),
        (aten._amp_foreach_non_finite_check_and_unscale_, [free(4), free(5) / 0], *scalers),
        (
            aten._amp_update_scale_,
            scalers[1],
            torch.tensor(1, dtype=torch.int32),
            scalers[0],
            2.0,
            0.5,
            2,
        ),
        (aten._assert_async, torch.ones(1)),
        (aten._assert_async, torch.ones(1), "it holds"),
        (aten._cholesky_solve_helper, free(4, 2), free(4, 4).tril() / 4 + torch.eye(4), False),
        (aten._convert_indices_from_coo_to_csr, rows, 4),
        (aten._convert_indices_from_csr_to_coo, torch.tensor([0, 2, 3, 3, 5]), rows),
        (
            aten._convolution,
            image,
            free(4, 3, 3, 3),
            None,
            [1],
            [0],
            [1],
            False,
            [0],
            1,
            *[False] * 4,
        ),
        (ctc_loss, free(6, 2, 5), targets, *lengths),
        (
            gradients(
                lambda x, *rest: aten._ctc_loss.Tensor(
                    x.log_softmax(2), rest[0], *map(torch.tensor, lengths)
                )[0]
            ),
            free(6, 2, 5),
            targets,
        ),
        (running_minimum, free(4, 5)),
        (
            lambda *args: aten._embedding_bag_forward_only(*args)[0],
            free(5, 3),
            rows,
            torch.tensor([0, 2]),
        ),
        (aten._foreach_zero_, [free(4), free(2, 3)]),
        *(
            (adagrad, rate, free(5), free(5), torch.rand(5), torch.tensor(3.0))
            for rate in (0.1, torch.tensor(0.1))
        ),
        (lambda x, weight: aten._fused_rms_norm(x, [6], weight, 0.1)[0], free(4, 6), free(6)),
        (rms_norm_backward, free(4, 6), free(4, 6), free(6)),
        (aten._int_mm, *bytes_),
        (lambda a, b, out: torch._int_mm(a, b, out=out), *bytes_, torch.zeros(17, 8).int()),
        (aten._logcumsumexp, free(4, 5), 1),
        (lambda x: on_its_device(layer.self_attn, False)(x, x, x), free(2, 5, 8)),
        (on_its_device(layer, False), free(2, 5, 8)),
        (on_its_device(nn.TransformerEncoder(layer, 2), False), free(2, 5, 8), None, padding),
        (on_its_device(nn.LSTMCell(3, 4)), free(2, 3)),
        (on_its_device(nn.LSTMCell(3, 4)), free(2, 3).double()),
        (aten._unique, whole, True, True),
        (aten.unique_dim_consecutive, whole[[0, 0, 1, 2]], 0, True, True),
        (gradients(lambda x: F.interpolate(x, 4, mode="bicubic", antialias=True)), image),
        (gradients(lambda *args: aten._weight_norm_interface(*args)[0]), free(4, 5), free(4, 1)),
        (batch_norm_backward, free(2, 3, 6, 6), image, free(3)),
        (
            lambda *args: aten._native_batch_norm_legit(*args, True, 0.1, 1e-5),
            image,
            free(3),
            free(3),
            free(3),
            torch.rand(3),
        ),
        (batch_norm_in_steps, image, free(3), free(3), free(2, 3, 6, 6)),
        (gradients(lambda x: F.unfold(x, 2)), image),
        (aten.conj_physical_, torch.randn(5, dtype=torch.complex64)),
        (aten.embedding_renorm_, free(5, 3), rows, 0.5, 2.0),
        (aten.histogram.bin_ct, free(40), 5),
        (aten.native_dropout, free(16, 33), 0.3, True),
        (
            lambda x: aten.norm.ScalarOpt_dim_dtype(x, 2, [1], False, dtype=torch.float32),
            free(4, 5),
        ),
        (aten.random_.default, torch.zeros(400, dtype=torch.uint8)),
        (aten.random_.to, torch.zeros(400), 7),
        (getattr(aten.random_, "from"), torch.zeros(400), -3, 7),
        (
            lambda out: aten.randperm.generator_out(40, generator=None, out=out),
            torch.zeros(40).long(),
        ),
        (lambda out: aten.range.out(1, 6, 1, out=out), free(6)),
        (
            lambda *args: aten.scatter.reduce(*args, reduce="multiply"),
            free(4, 5),
            1,
            places,
            free(4, 5),
        ),
        (repacked, free(17, 33)),
        (F.scaled_dot_product_attention, image, image, image),
    ]
    return [Sample(function, tuple(args)) for function, *args in written]


def vendor_calls():
    """On the CPU each of npu's own operators runs its definition."""
    import torch_npu
    from ecosystem import fused_cases
    from serving.cases import every_case

    def fused(case):
        def run(*args, **kwargs):
            function = getattr(torch_npu, case.function)
            first = lambda *args: function(*args, **kwargs)  # noqa: E731
            if case.function.startswith("npu_fusion_attention"):
                first = lambda *args: function(*args, **kwargs)[0]  # noqa: E731
            return gradients(first)(*args)

        return Sample(run, case.args, case.kwargs)

    def adam_w(*tensors):
        torch.ops.npu._adam_w_(*tensors[:3], None, tensors[3], 0.1, 0.9, 0.99, 0.1, 1e-8, False)

    def lstm(x, hidden, cell, *weights):
        state = hidden.expand(1, 1, 2), cell.expand(1, 1, 2)
        return torch.lstm(x[:, None], state, weights, False, 1, 0.0, True, False, False)[0]

    def dropped_bits(like):
        return torch.ops.npu._dropout_mask(like, 4096, 0.7).float()

    return [
        *(fused(case) for name, case in fused_cases.cases().items() if "drop" not in name),
        *(Sample(functools.partial(case.call, torch_npu), case.arguments) for case in every_case()),
        Sample(adam_w, (free(5), free(5), torch.rand(5), free(5))),
        Sample(dropped_bits, (free(2),)),
        Sample(torch.linalg.inv, (torch.eye(3) + torch.rand(2, 3, 3) / 4,)),
        Sample(gradients(lstm), tuple(map(free, (3, 1, 1, 8, 8), (2, 2, 2, 2, 2)))),
        Sample(torch.ops.npu._casts, ([torch.rand(5), torch.rand(2, 3)], torch.bfloat16)),
        *(
            Sample(torch.ops.npu._products, (torch.rand(3, 4), weights, biases, stacked))
            for weights in [list(torch.rand(2, 4, 5)), list(torch.rand(2, 5, 4).mT)]
            for biases, stacked in [([], True), (list(torch.rand(2, 5)), False)]
        ),
    ]


def cuda_backward_calls(subjects):
    (attention,) = (each for each in subjects if each.name == "cuda.attention")
    samples = attention.samples(torch.float32, False)
    return [
        Sample(gradients(functools.partial(call.function, **call.kwargs)), call.args)
        for call in samples
    ]
