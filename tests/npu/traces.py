"""What the plugin asks of CANN, as the emulator's trace records it."""

import tempfile
from pathlib import Path

from devicehub_npu import emulate
from processes import ROOT, environment, json_lines, run_on


def trace_of(code, use=(), variables=(), **settings):
    """Each CANN call of code run as by ``run_on``, with these settings of the emulator."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace")
        env = emulate.environment(trace=trace, **settings) | dict(variables)
        env["PYTHONPATH"] = environment(ROOT / "tests")["PYTHONPATH"]
        run_on("npu", code, {"fallback": "error", **dict(use)}, env=env)
        return json_lines(trace)


def names(trace):
    return [line["call"] for line in trace]
