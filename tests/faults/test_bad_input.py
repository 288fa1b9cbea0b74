"""Damaged checkpoints and absurd sizes, in a process that may not grow past a cap."""

import textwrap

import pytest
from processes import run_on

CAPPED = """
    import io, random, resource, sys, warnings, zipfile

    warnings.simplefilter("ignore")
    kept = torch.arange(4.0, device=device)
    assert (kept + 1).sum().item() == 10
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
"""
STILL_WORKS = "\nassert (kept * 2).tolist() == [0, 2, 4, 6]"


@pytest.fixture(params=["cpu_ref", "npu"])
def run_capped(request):
    start = textwrap.dedent(CAPPED)
    return lambda code: run_on(
        request.param, start + textwrap.dedent(code) + STILL_WORKS, {"fallback": "allow"}
    )


def test_absurd_sizes_are_refused(run_capped):
    run_capped("""
        for n in (2**33, 2**40, 2**59, 2**62, 2**63 - 1):
            for statement in [
                "torch.empty(n, device=device)",
                "torch.zeros(n, n, device=device)",
                "torch.randn(n, device=device)",
                "torch.arange(n, device=device)",
                "torch.eye(n, device=device)",
                "torch.empty_strided((4,), (n,), device=device)",
                "torch.empty(n, pin_memory=True)",
                "torch.UntypedStorage(n, device=device)",
                "kept.resize_(n)",
                "kept.untyped_storage().resize_(n)",
                "kept.repeat(n)",
                "kept.as_strided((n,), (1,))",
                "kept[:1].expand(n) + 1",
                "kept[:1].expand(n).cpu()",
                "kept[:1].expand(n).sort()",
                "kept[:1].expand(n, 1) @ kept[None]",
                "torch.zeros(1).expand(n).to(device)",
                "torch.nn.functional.pad(kept, (0, n))",
                "torch.nn.functional.one_hot(kept.long(), n)",
                "torch.bincount(kept.long(), minlength=n)",
                "kept.to_sparse().sparse_resize_((n,), 1, 0).to_dense()",
            ]:
                try:
                    eval(statement)
                except (RuntimeError, ValueError):
                    continue
                sys.exit(f"{statement} gave no error for {n}")
    """)


def test_a_damaged_checkpoint_loads_or_fails_as_it_does_on_the_cpu(run_capped):
    run_capped("""
        whole = torch.arange(600.0, device=device).view(20, 30)
        file = io.BytesIO()
        torch.save({"whole": whole, "view": whole[3:, ::2], "half": whole.half()}, file)
        with zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
        (pickled,) = (name for name in members if name.endswith("data.pkl"))

        def damage(data, draw):
            at, kind = draw.randrange(len(data)), draw.randrange(3)
            huge = b"\\x8a\\x08" + (2 ** draw.randrange(31, 63)).to_bytes(8, "little")
            if kind == 0:
                return data[:at]
            if kind == 1 or (at := data.find(b"K", at)) < 0:
                return data[:at] + bytes([draw.randrange(256)]) + data[at + 1 :]
            return data[:at] + huge + data[at + 2 :]  # in place of a one-byte integer

        def load(data, location):
            try:
                loaded = torch.load(io.BytesIO(data), map_location=location)
                return {key: value.cpu().clone() for key, value in loaded.items()}
            except Exception:
                return None

        refused = 0
        for seed in range(600):
            draw, file = random.Random(seed), io.BytesIO()
            victim = draw.choice([pickled, pickled, None, draw.choice(list(members))])
            with zipfile.ZipFile(file, "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, damage(data, draw) if name == victim else data)
            data = file.getvalue() if victim else damage(file.getvalue(), draw)
            expected, actual = load(data, "cpu"), load(data, device)
            assert (expected is None) == (actual is None), seed
            if expected:
                torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
            refused += expected is None
        assert 100 < refused < 600
    """)
