"""What one rank keeps for the comparison with the others."""

from __future__ import annotations

import os
import pickle
import time
import zlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from devicehub.parity.calls.call import copy_to_cpu, leaves, unobserved
from devicehub.parity.report import Report
from devicehub.parity.report.findings import Site
from devicehub.parity.session import Session
from devicehub.verdict.operators import Operator
from devicehub.verdict.tensors import is_plain

#: Values that are kept of each piece.
VALUES = 256
#: Seconds to wait for a collective. A program may rely on going on while one is still pending.
PATIENCE = 60.0


@dataclass(frozen=True)
class Piece:
    """What stands for a tensor: some of its values, and a checksum of all."""

    count: int
    checksum: int
    dtype: torch.dtype
    values: Any

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Piece:
        flat = copy_to_cpu(tensor.detach()).resolve_conj().flatten().contiguous()
        real = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
        step = len(real) // VALUES | 1
        some = torch.cat([real[::step], real[-8:]])
        some = some.double() if some.is_floating_point() else some.long()
        return cls(len(flat), zlib.crc32(flat.view(torch.uint8).numpy()), real.dtype, some.numpy())


@dataclass(frozen=True)
class Collective:
    """One rank's part in one transfer. A list has a piece for each rank, or one for all."""

    #: The same on all the ranks that took part.
    key: tuple[Any, ...]
    op: str
    #: The group's ranks, and this one's place among them.
    ranks: tuple[int, ...]
    member: int
    reduction: str | None
    root: int | None
    sent: list[Piece]
    received: list[Piece]
    index: int
    step: int
    site: Site

    @property
    def starts_a_call(self) -> bool:
        """A coalesced call is several transfers, which the key numbers last."""
        return not self.key[-1]


@dataclass(frozen=True)
class Weights:
    step: int
    checksums: tuple[int, ...]


def _transfers(name: str, named: dict[str, Any], size: int) -> list[tuple[Any, Any]] | None:
    """For each transfer of a collective, the tensors that are sent and those that are received."""

    def split(tensor: torch.Tensor, sizes: Any = None) -> Any:
        return tensor.split(sizes) if sizes else tensor.reshape(size, tensor.numel() // size)

    outputs, inputs = [*named.values()][:2]
    match name:
        case "allreduce_" | "allreduce_coalesced_" | "reduce_" | "broadcast_":
            return [([each], [each]) for each in outputs]
        case "allgather_" | "gather_":
            return [(inputs, outputs[0] if outputs else [])]
        case "reduce_scatter_" | "scatter_":
            return [(inputs[0] if inputs else [], outputs)]
        case "alltoall_":
            return [(inputs, outputs)]
        case "alltoall_base_":
            return [
                (
                    split(inputs, named["input_split_sizes"]),
                    split(outputs, named["output_split_sizes"]),
                )
            ]
        case "_allgather_base_" | "allgather_into_tensor_coalesced_":
            return [([i], split(o)) for i, o in zip(leaves(inputs), leaves(outputs), strict=True)]
        case "_reduce_scatter_base_" | "reduce_scatter_tensor_coalesced_":
            return [(split(i), [o]) for i, o in zip(leaves(inputs), leaves(outputs), strict=True)]
    return None


class RankLog:
    def __init__(self, folder: Path) -> None:
        self._file = folder / f"{os.getpid()}.log"
        self._since, self._patient, self._rank = 1, True, -1
        self._counts: Counter[str] = Counter()

    def _write(self, entry: object) -> None:
        with self._file.open("ab") as file:
            pickle.dump(entry, file)

    def resume(self, step: int) -> None:
        """Collectives are counted from here, so that ranks which checked other steps never mix."""
        self._since = step
        self._counts.clear()

    def save(self, report: Report, finished: bool) -> None:
        """Also during the run, since a launcher kills every rank when one fails."""
        if report.calls:
            known = dist.is_available() and dist.is_initialized()
            rank = dist.get_rank() if known else int(os.environ.get("RANK", -1))
            self._rank = max(rank, self._rank)
            partial = self._file.with_suffix(".partial")
            partial.write_bytes(pickle.dumps((self._rank, finished, report)))
            partial.replace(self._file.with_suffix(".report"))

    def note_weights(self, step: int, optimizer: torch.optim.Optimizer, report: Report) -> None:
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        with torch.no_grad():
            parts = [p.to_local() if hasattr(p, "to_local") else p for p in weights]
        with unobserved():
            self._write(Weights(step, tuple(Piece.of(p).checksum for p in parts if is_plain(p))))
        self.save(report, finished=False)

    def run(
        self, operator: Operator, args: Any, kwargs: Any, site: Site, session: Session
    ) -> tuple[Any, str]:
        """Make the call. Returns its result, and the reason if it cannot be checked."""
        named = operator.named(args, kwargs)
        plain = all(is_plain(t) for t in leaves(args) if isinstance(t, torch.Tensor))
        group = (
            dist.ProcessGroup.unbox(named["process_group"]) if "process_group" in named else None
        )
        name = operator.family.removeprefix("c10d::")
        with unobserved():
            transfers = group and plain and self._patient and _transfers(name, named, group.size())
            sent = [list(map(Piece.of, pieces)) for pieces, _ in transfers or ()]
        result = operator.overload(*args, **kwargs)
        if not (group and transfers):
            return (
                result,
                "it involves other processes"
                if self._patient
                else "an earlier collective was left pending",
            )
        self._counts[group.group_name] += 1
        if not self._wait(list(leaves(result))[-1]):
            return result, "it was left pending"
        reduction = (
            dist.ReduceOp.RedOpType(named["reduce_op"].op()).name if "reduce_op" in named else None
        )
        ranks = tuple(dist.get_process_group_ranks(group))
        with unobserved():
            # Made afresh, since a piece of a tensor that has gaps is a copy.
            for position, (_, pieces) in enumerate(_transfers(name, named, group.size()) or ()):
                key = group.group_name, ranks, self._since, self._counts[group.group_name], position
                parts = (
                    reduction,
                    named.get("root_rank"),
                    sent[position],
                    list(map(Piece.of, pieces)),
                )
                place = session.report.calls + 1, session.step.number, site
                self._write(Collective(key, operator.name, ranks, group.rank(), *parts, *place))
        return result, ""

    def _wait(self, boxed: Any) -> bool:
        """A call that is not asynchronous has no work to wait for, and is ordered on its stream."""
        if (work := dist.Work.unbox(boxed)) is None:
            return True
        deadline = time.monotonic() + PATIENCE
        while not work.is_completed() and time.monotonic() < deadline:
            time.sleep(1e-4)
        self._patient = work.is_completed()
        return self._patient and bool(work.wait())
