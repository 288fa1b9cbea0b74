"""Compiled ``flex_attention``, against attention that is written out on the CPU."""

import pytest
import torch
from on_device import gradients, moved
from torch.testing import assert_close

LENGTH, BLOCK = 40, 16


@pytest.fixture
def flex(device):
    from torch.nn.attention import flex_attention

    torch.compiler.reset()
    return flex_attention


def assert_attends(device, flex, block_mask, allowed, mode=None):
    def written_out(query, key, value, slopes):
        key, value = (x.repeat_interleave(2, 1) for x in (key, value))
        at = torch.arange(LENGTH)
        scores = query @ key.mT / 4 + slopes[:, None, None] * (at[:, None] - at) / 50
        return scores.masked_fill(~allowed, -torch.inf).softmax(3) @ value

    @torch.compile(fullgraph=True, mode=mode)
    def compiled(query, key, value, slopes):
        def tilt(score, batch, head, row, column):
            return score + slopes[head] * (row - column) / 50

        return flex.flex_attention(query, key, value, tilt, block_mask, enable_gqa=True)

    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, LENGTH, 16) for heads in (4, 2, 2)] + [torch.randn(4)]
    expected = written_out(*(x.requires_grad_() for x in inputs))
    actual = compiled(*(theirs := moved(inputs, device)))
    assert_close(
        moved([actual, gradients(actual, theirs)], "cpu"), [expected, gradients(expected, inputs)]
    )


def test_a_mask_from_a_function(device, flex):
    def mask_with(documents):
        return lambda batch, head, row, column: (
            (row >= column) & (documents[row] == documents[column])
        )

    at, documents = torch.arange(LENGTH), torch.arange(LENGTH) // 35
    sizes = None, None, LENGTH, LENGTH, device, BLOCK
    block_mask = flex.create_block_mask(mask_with(documents.to(device)), *sizes)
    assert_attends(device, flex, block_mask, mask_with(documents)(0, 0, at[:, None], at))


def test_a_mask_that_lists_its_blocks(device, flex):
    """The function applies to the partial blocks alone, and blocks that are not listed are out."""
    counts = torch.ones(1, 1, 3, dtype=torch.int32, device=device)
    partial, full = (
        torch.tensor([[rows]], dtype=torch.int32, device=device)
        for rows in ([[0, 1, 2], [1, 0, 2], [2, 0, 1]], [[2, 0, 1], [0, 1, 2], [0, 1, 2]])
    )
    block_mask = flex.BlockMask.from_kv_blocks(
        counts, partial, counts, full, BLOCK, lambda b, h, row, column: row >= column, (LENGTH,) * 2
    )
    at = torch.arange(LENGTH)
    row, column = at[:, None] // BLOCK, at // BLOCK
    allowed = (row == column) & (at[:, None] >= at) | (column == torch.tensor([2, 0, 0])[row])
    assert_attends(device, flex, block_mask, allowed)
