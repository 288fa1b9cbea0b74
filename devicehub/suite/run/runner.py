"""A whole run, from a selection to a report."""

from __future__ import annotations

import contextlib
import gc
import os
import platform
import time
import warnings
from importlib import metadata

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from devicehub._core.activation import ActivePlugin
from devicehub._torch import opinfo, private
from devicehub._torch.compiling import backend
from devicehub.plugin import check_plans
from devicehub.suite.report.expected import ExpectedFailures
from devicehub.suite.report.results import Report
from devicehub.suite.run.case import Target
from devicehub.suite.run.pool import Pool
from devicehub.suite.selection import Selection, UsageError
from devicehub.verdict.reference import find_reference


def run(
    plugin: ActivePlugin, selection: Selection, reference: str, workers: int, timeout: float
) -> Report:
    """This process never touches the device, and starts no threads, so that it can fork."""
    started = time.monotonic()
    torch.set_num_threads(1)
    private.require("The judge", "The suite")
    opinfo.hide_cuda()
    conformance, status = plugin.conformance, plugin.status
    if selection.compiled and not backend.compiler.compile:
        raise UsageError(f"--compiled: {plugin.name} has no compiler of its own for graphs.")
    find_reference(reference)
    check_plans()
    if conformance.before_suite:
        conformance.before_suite()
    expected = ExpectedFailures(conformance.expected_failures)
    with warnings.catch_warnings(), torch.autograd.set_multithreading_enabled(False):
        warnings.simplefilter("ignore")
        from devicehub.suite.run.catalog import jobs_for

        jobs = jobs_for(plugin, selection)
    # Or each worker's collector would go through the databases, and so copy them.
    gc.freeze()

    versions = {name: metadata.version(name) for name in ("devicehub", "torch")}
    versions |= {"python": platform.python_version(), "platform": platform.platform()}
    partial = selection != Selection(selection.sampling, compiled=selection.compiled)
    report = Report(
        plugin.name,
        status.summary,
        status.emulated,
        selection.sampling,
        partial,
        versions,
        reference,
        selection.compiled,
    )
    target = Target(torch.device(plugin.name), conformance.precision, reference=reference)
    pool = Pool(jobs, target, timeout)
    try:
        _gather(pool, workers, expected, report)
    except KeyboardInterrupt:
        report.partial = report.interrupted = True
    if not (report.rows or report.interrupted):
        raise UsageError("No case fits these options.")
    # Only now, so that a plugin for which this spoils a fork fails one case and not all.
    module = torch.get_device_module(plugin.name)
    with contextlib.suppress(RuntimeError):
        versions["cards"] = ", ".join(map(module.get_device_name, range(module.device_count())))
    report.seconds, report.cpu_seconds = time.monotonic() - started, sum(os.times()[:4])
    return report


def _gather(pool: Pool, workers: int, expected: ExpectedFailures, report: Report) -> None:
    console = Console(stderr=True)
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not console.is_terminal,
    )
    checks_run: set[str] = set()
    with progress, contextlib.closing(pool.run(workers)) as outcomes:
        task, shown = progress.add_task(report.label, total=len(pool.jobs)), 0.0
        for job, case, outcome in outcomes:
            # The list is of the kernels' failures, which the compiler need not share.
            listed = outcome.failed or not report.compiled
            report.add(job.source, case, outcome, expected.cause(case, outcome) if listed else None)
            checks_run.add(case.rpartition("/")[0])
            if time.monotonic() - shown > 0.2:
                shown = time.monotonic()
                progress.update(task, completed=pool.finished, refresh=True)
    if report.sampling == "exhaustive" and not report.compiled:
        report.unmet = expected.unmet(checks_run, [each.case for each in report.failures])
