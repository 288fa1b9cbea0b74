"""Several cards, and several threads."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import torch

from devicehub.suite.contract.asserts import (
    Inapplicable,
    clause,
    keep_busy,
    numbers,
    require,
    require_equal,
    require_error,
)


def _two_cards(device: torch.device) -> tuple[torch.device, torch.device]:
    if torch.get_device_module(device).device_count() < 2:
        raise Inapplicable
    return torch.device(device.type, 0), torch.device(device.type, 1)


@clause
def no_two_cards_have_one_uuid(device: torch.device) -> None:
    module = torch.get_device_module(device)
    cards = map(module.get_device_properties, range(module.device_count()))
    uuids = [card.uuid for card in cards if hasattr(card, "uuid")]
    require(len(set(uuids)) == len(uuids), f"the cards' uuids are {uuids}")


@clause
def every_card_computes(device: torch.device) -> None:
    module, values = torch.get_device_module(device), numbers(8, 8)
    for card in range(module.device_count()):
        require(module.get_device_name(card), f"card {card} has no name")
        there = values.to(torch.device(device.type, card))
        result = there @ there + 1
        require(result.device == there.device, f"a result of card {card} is on {result.device}")
        require_equal(result, values @ values + 1, f"a product on card {card}")
    require(module.current_device() == 0, "an operator changed the current card")


@clause
def a_missing_card_is_an_error(device: torch.device) -> None:
    count = torch.get_device_module(device).device_count()
    with require_error(Exception, "a tensor on a card that does not exist"):
        torch.zeros(1, device=torch.device(device.type, count))


@clause
def new_tensors_go_to_the_current_card(device: torch.device) -> None:
    first, second = _two_cards(device)
    with torch.get_device_module(device).device(second):
        require(torch.ones(2, device=device).device == second, "the current card was ignored")
    require(torch.ones(2, device=device).device == first, "the current card was not restored")


@clause
def sparse_and_nested_tensors_stay_on_their_card(device: torch.device) -> None:
    _, second = _two_cards(device)
    values = numbers(4, 6)
    for layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        made, moved = values.to(second).to_sparse(layout=layout), values.to_sparse(layout=layout)
        for sparse in (made, moved.to(second), made.clone(), made.neg().neg()):
            require(sparse.device == second, f"a {layout} tensor of card 1 is on {sparse.device}")
            require_equal(sparse.to_dense(), values, f"a {layout} tensor on card 1")
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([values, values[:1]], layout=layout, device=second)
        for part in (nested.clone() * 2).unbind():
            require(part.device == second, f"a nested tensor of card 1 has a part on {part.device}")
            require_equal(part, values[: len(part)] * 2, f"a nested {layout} tensor on card 1")


@clause
def copies_between_cards_wait(device: torch.device) -> None:
    first, second = _two_cards(device)
    values = numbers(33, 65)
    source = values.to(first)
    keep_busy(first)
    source += 1
    moved, turned = source.to(second), source.T.to(second, torch.float16)
    source += 1
    require_equal(moved, values + 1, "a copy to another card")
    require_equal(turned, (values + 1).T.half(), "a transposed copy to another card")


@clause
def operands_share_a_card(device: torch.device) -> None:
    here = torch.ones(3, device=device)
    with require_error(RuntimeError, "adding a CPU tensor"):
        here + torch.ones(3)
    _, second = _two_cards(device)
    with require_error(RuntimeError, "adding tensors of two cards"):
        here + torch.ones(3, device=second)


@clause
def new_threads_need_no_setup(device: torch.device) -> None:
    inputs = [numbers(16, 16) for _ in range(8)]
    shared = inputs[0].to(device)

    def work(values: torch.Tensor) -> torch.Tensor:
        return (values.to(device) @ shared + 1).cpu()

    with ThreadPoolExecutor(4) as threads:
        for values, result in zip(inputs, threads.map(work, inputs), strict=True):
            require_equal(result, values @ inputs[0] + 1, "a product on another thread")


@clause
def backward_runs_on_autograds_thread(device: torch.device) -> None:
    values = numbers(8, 8)
    leaf = values.to(device).requires_grad_()
    with torch.autograd.set_multithreading_enabled(True):
        (gradient,) = torch.autograd.grad((leaf * leaf).sum(), leaf)
    require_equal(gradient, 2 * values, "a gradient")
