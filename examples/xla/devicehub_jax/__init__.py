"""Whatever devices JAX has, as the cards of the PyTorch device ``jax``."""

import functools
from pathlib import Path

from devicehub.isolation import in_another_process
from devicehub.plugin import Buffers, Card, Compiler, Conformance, Device, Status, hookimpl


@functools.cache
def cards() -> list[Card]:
    from .runtime import list_cards

    # Listing starts XLA's threads, which a forked child would then lack.
    return in_another_process(list_cards)


@hookimpl
def devicehub_status() -> Status:
    try:
        return Status(True, ", ".join(card.name for card in cards()))
    except (ImportError, RuntimeError) as error:
        return Status(False, str(error), "Install the build of JAX for your hardware.")


@hookimpl
def devicehub_device() -> Device:
    from .runtime import Stream

    return Device(cards(), new_stream=Stream)


@hookimpl
def devicehub_allocator() -> Buffers:
    from .runtime import Arrays

    return Arrays()


@hookimpl
def devicehub_compiler() -> Compiler:
    from .compiling import cache_on_disk, compile_graph
    from .operators import OPERATORS

    cache_on_disk()
    return Compiler(operators=list(OPERATORS), compile=compile_graph)


@hookimpl
def devicehub_conformance() -> Conformance:
    failures = Path(__file__).with_name("expected_failures.txt")
    return Conformance(expected_failures=failures, compiles_each_shape=True)
