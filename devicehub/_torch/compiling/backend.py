"""The active plugin's compiler."""

from __future__ import annotations

from devicehub.plugin import Compiler

#: Set at activation.
compiler = Compiler()
