"""Which cases a run holds. A case is named ``subject/dtype/check/sample``."""

from __future__ import annotations

import fnmatch
import functools
import re
import zlib
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

DTYPES = ("float32", "float16", "bfloat16", "float64", "int64", "bool", "complex64")
#: Stands for the dtype of a case that has none.
NO_DTYPE = "any"
EVERY = 1 << 30
ALL = (EVERY, EVERY)


class UsageError(ValueError):
    """The command line, or a file that it names, is wrong."""


@dataclass(frozen=True)
class Quotas:
    """How many samples of a subject each check gets, in float32 and in every other dtype."""

    forward: tuple[int, int]
    backward: tuple[int, int]
    #: Layouts, formats, ``out=`` and in-place.
    variant: tuple[int, int]
    synthetic: tuple[int, int]
    errors: int
    #: How many of a subject's samples are generated to choose from, in dtypes but float32.
    generated: int
    #: Samples with more elements than this are only tested unchanged.
    elements: int = 100_000
    #: A subject gets one in so many of the other dtypes, and of the checks that change a sample.
    thinning: int = 1

    def keeps(self, name: str) -> bool:
        return zlib.crc32(name.encode()) % self.thinning == 0


SAMPLINGS = {
    "brief": Quotas((2, 1), (1, 0), (1, 0), (1, 0), errors=2, generated=12, thinning=6),
    "quick": Quotas((8, 2), (2, 0), (1, 0), (1, 0), errors=4, generated=12),
    "full": Quotas(ALL, (EVERY, 6), (EVERY, 2), (2, 1), errors=EVERY, generated=EVERY),
    "exhaustive": Quotas(ALL, ALL, ALL, ALL, errors=EVERY, generated=EVERY, elements=EVERY),
}


def matcher(patterns: Iterable[str]) -> re.Pattern[str]:
    """Matches what any of the shell-style patterns does."""
    return re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")


#: The checks of layouts, writes and repeats, none of which a compiler sees.
NOT_OF_VALUES = re.compile(
    "offset|permuted|channels-last|out|in-place|repeated|updated|contract|.*(strided|many-calls)"
)


@dataclass(frozen=True)
class Selection:
    sampling: str = "quick"
    #: Patterns for names of subjects, or names of operators; empty for all.
    subjects: Collection[str] = ()
    dtypes: Collection[str] = ()
    #: Patterns for names of checks.
    checks: Collection[str] = ()
    #: If given, exactly these cases, whatever the sampling.
    cases: frozenset[str] | None = None
    #: Whether to test the plugin's compiler, in place of its kernels.
    compiled: bool = False

    def by_default(self, compiles_each_shape: bool) -> Selection:
        """With the sampling for a user who has chosen none."""
        is_slow = (compiles_each_shape or self.compiled) and not (self.subjects or self.cases)
        return replace(self, sampling="brief" if is_slow else "quick")

    @property
    def quotas(self) -> Quotas:
        return SAMPLINGS["exhaustive" if self.cases is not None else self.sampling]

    @functools.cached_property
    def _checks(self) -> re.Pattern[str]:
        return matcher(self.checks or ["*"])

    @functools.cached_property
    def _prefixes(self) -> set[str]:
        parts = [case.split("/") for case in self.cases or ()]
        return {"/".join(part[:length]) for part in parts for length in (2, 3, 4)}

    def has_check(self, check: str) -> bool:
        return bool(self._checks.match(check)) and not (
            self.compiled and NOT_OF_VALUES.match(check)
        )

    def reaches(self, name: str) -> bool:
        """Whether it is a chosen case's name, or the start of one up to a slash."""
        return self.cases is None or name in self._prefixes
