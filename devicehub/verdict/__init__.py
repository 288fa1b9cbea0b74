"""Fault or rounding? The judging that parity and the shared suite have in common."""

from devicehub.verdict.judging import judge
from devicehub.verdict.operators import definition
from devicehub.verdict.rounding import Tolerance, Verdict
from devicehub.verdict.snapshot import mirror
from devicehub.verdict.tensors import tensors_in

__all__ = ["Tolerance", "Verdict", "definition", "judge", "mirror", "tensors_in"]
