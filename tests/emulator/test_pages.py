"""Large allocations take host memory only where they are written."""

import processes


def test_a_cache_that_fills_the_card_is_poisoned_then_zeroed_and_stays_small():
    code = """
        import resource
        cache = torch.empty(3 << 28, device=device)
        assert cache[:: 1 << 20].isnan().all()
        cache[: 1 << 25] = 1
        cache[3:-5].zero_()
        cache[1 << 29] = 2
        assert cache[:5].tolist() == [1, 1, 1, 0, 0] and cache[-6] == 0 and cache[-5:].isnan().all()
        assert cache[3 : 1 << 25].sum() == 0 and cache[1 << 20 :: 1 << 20].sum() == 2
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20  # KiB, for 3 GiB
    """
    processes.run_on("npu", code, use={"emulate": True})
