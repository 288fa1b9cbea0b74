"""The rotary embeddings, beside products of complex numbers."""

import torch
from serving.cases import Case
from witness.program import values


def data(*shape, seed=0, dtype=torch.float32):
    return values(*shape, seed=seed).detach().to(dtype)


def turned(x, cos, sin, halves=True):
    """`cos` and `sin` have an entry for each pair. What lies beyond the pairs stays."""
    pairs, out = cos.shape[-1], x.clone()
    real = slice(pairs) if halves else slice(0, 2 * pairs, 2)
    imaginary = slice(pairs, 2 * pairs) if halves else slice(1, 2 * pairs, 2)
    product = (x[..., real].float() + 1j * x[..., imaginary].float()) * (
        cos.float() + 1j * sin.float()
    )
    out[..., real], out[..., imaginary] = product.real, product.imag
    return out


def mrope(name, head, pairs, dtype, rows=None, **options):
    """Query and key are parts of one projection. `rows` has the row of positions for each pair."""

    options.setdefault("mrope_section", [0, 0, 0])  # torch_npu's own default is a dangling pointer

    def parts(qkv):
        return qkv[:, : 2 * head], qkv[:, 2 * head : 3 * head]

    def call(torch_npu, positions, qkv, cache):
        return torch_npu.npu_mrope(positions, *parts(qkv), cache, head, **options)

    def plain(positions, qkv, cache):
        of_pairs = positions[rows].T if rows else positions[:, None].expand(-1, pairs)
        factors = [half.gather(0, of_pairs)[:, None] for half in cache.chunk(2, 1)]
        halves = options.get("rotary_mode", "half") == "half"
        return [turned(x.view(3, -1, head), *factors, halves).flatten(1) for x in parts(qkv)]

    positions = torch.tensor([[4, 0, 6], [1, 5, 2], [3, 3, 0], [2, 6, 1]])
    positions = positions[: max(rows) + 1] if rows else positions[0].clone()
    tensors = data(3, 4 * head, dtype=dtype), data(7, 2 * pairs, seed=1, dtype=dtype)
    return Case(f"mrope.{name}", call, plain, (positions, *tensors))


def in_place(name, tokens, head, dtype, **options):
    def call(torch_npu, qkv, cos, sin):
        factors = [torch.cat([half, half], -1) for half in (cos, sin)]
        query, key = qkv[..., :2, :], qkv[..., 2:3, :]
        return *torch_npu.npu_apply_rotary_pos_emb(query, key, *factors, **options), qkv

    def plain(qkv, cos, sin):
        qkv[..., :3, :] = turned(qkv[..., :3, :], cos, sin)
        return qkv[..., :2, :], qkv[..., 2:3, :], qkv

    factors = [data(*tokens, 1, head // 2, seed=seed, dtype=dtype) for seed in (1, 2)]
    arguments = data(*tokens, 4, head, dtype=dtype), *factors
    return Case(f"apply_rotary_pos_emb.{name}", call, plain, arguments)


def into_halves(x, cos, sin):
    """`cos` and `sin` have an entry for each element."""
    real, imaginary = x[..., ::2].float(), x[..., 1::2].float()
    return torch.cat([real, imaginary], -1) * cos + torch.cat([-imaginary, real], -1) * sin


def interleaved(name, tokens, dtype):
    factors = [data(2, 1, tokens, 64, seed=seed, dtype=dtype) for seed in (1, 2)]
    return Case(
        f"interleave_rope.{name}",
        lambda torch_npu, *tensors: torch_npu.npu_interleave_rope(*tensors),
        lambda *tensors: into_halves(*tensors).to(dtype),
        (data(2, 3, 4, 64, dtype=dtype).transpose(1, 2), *factors),
    )


def latents(mode, index, slots, dtype, quantized=False):
    """`slots` has each token's block or batch, and its place in that."""
    paged, tokens, length = mode != "Norm", len(slots) // 2, 32 if quantized else 16

    def call(torch_npu, *tensors):
        scales = dict(zip(("k_rope_scale", "c_kv_scale"), tensors[7:], strict=False))
        results = torch_npu.npu_kv_rmsnorm_rope_cache(
            *tensors[:7], **scales, epsilon=0.5, cache_mode=mode, is_output_kv=paged
        )
        return *results[: 4 if paged else 2], *tensors[5:7]

    def plain(kv, gamma, cos, sin, _, k_cache, ckv_cache, *scales):
        normal = torch.rms_norm(kv[..., :512].float(), [512], gamma.float(), 0.5)
        parts, caches = [into_halves(kv[..., 512:], cos, sin), normal], [k_cache, ckv_cache]
        for i, cache in enumerate(caches):
            rows = (parts[i] * scales[i]).round().clamp(-128, 127) if scales else parts[i]
            size = cache.shape[-1]
            piece = 32 // cache.itemsize if "NZ" in mode else size
            for row, slot in zip(rows.view(-1, size), slots, strict=True):
                if slot:
                    block = cache[slot[0]].view(-1, length, piece)
                    block[:, slot[1]] = row.view(-1, piece)
        return caches + [part.to(dtype) for part in parts if paged] + caches

    shapes = (2, 1, tokens, 576), (512,), (2, 1, tokens, 64), (2, 1, tokens, 64)
    inputs = [data(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]
    outer, stored = (4, length, 1) if paged else (2, 1, length), torch.int8 if quantized else dtype
    caches = [torch.full((*outer, size), 9, dtype=stored) for size in (64, 512)]
    scales = [40 * data(size) for size in (64, 512) if quantized]
    name = f"kv_rmsnorm_rope_cache.{mode}{'_int8' * quantized}"
    return Case(name, call, plain, (*inputs, torch.tensor(index), *caches, *scales))


def run_of(block, count):
    return [(block, place) for place in range(count)]


CASES = [
    in_place("batches", (2, 3), 128, torch.float32),
    in_place("tokens", (3,), 64, torch.float16, layout="TND"),
    interleaved("own_factors", 3, torch.float16),
    interleaved("shared_factors", 1, torch.bfloat16),
    latents("Norm", [[5, -1], [0, 5]], [(0, 5), None, (1, 0), (1, 5)], torch.float16),
    latents("PA", [37, -1, 0, 63], [(2, 5), None, (0, 0), (3, 15)], torch.bfloat16),
    latents("PA_NZ", [37, 2], [(2, 5), (0, 2)], torch.float16),
    latents("PA_NZ", [37, 2], [(1, 5), (0, 2)], torch.float16, quantized=True),
    latents("PA_BLK_BNSD", [48, 16], run_of(3, 2) + run_of(1, 2), torch.float16),
    latents(
        "PA_BLK_NZ",
        [32, 0, -1, 48],
        [*run_of(2, 16), (0, 0), *[None] * 16, (3, 0)],
        torch.float16,
    ),
    mrope("halves", 64, 32, torch.float16),
    mrope("part_of_neighbours", 48, 8, torch.float32, rotary_mode="interleave"),
    mrope(
        "sections", 64, 32, torch.bfloat16, [0] * 8 + [1] * 12 + [2] * 12, mrope_section=[8, 12, 12]
    ),
    mrope(
        "four_sections", 128, 64, torch.float32, sorted([0, 1, 2, 3] * 16), mrope_section=[16] * 4
    ),
    mrope(
        "interleaved_sections",
        *(128, 64, torch.float32, [0, 1, 2] * 20 + [0] * 4),
        mrope_section=[24, 20, 20],
        cache_mode="interleave",
    ),
]
