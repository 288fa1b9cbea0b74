"""The report: what a run found, and its forms for people and for programs."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path

from devicehub.parity.report.findings import Findings


class Report(Findings):
    def __str__(self) -> str:
        from devicehub.parity.report.rendering import as_text

        return as_text(self)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps({"ok": self.ok, **asdict(self)}, indent=1), "utf-8")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        from devicehub.parity.report.rendering import as_html

        Path(path).write_text(as_html(self), "utf-8", errors="backslashreplace")
