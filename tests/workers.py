"""Runs tests in one long-lived pytest process for each plugin, as a process can have only one."""

import functools
import os
import subprocess
import sys
import tempfile
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import pytest
from _pytest.runner import collect_one_node, runtestprotocol
from processes import environment_with_test_plugins

TIMEOUT_SECONDS = 600


class Worker:
    def __init__(self, config, plugin):
        requests, self.requests = Pipe(duplex=False)
        self.reports, reports = Pipe(duplex=False)
        descriptors = [requests.fileno(), reports.fileno()]
        self.log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [sys.executable, "-m", "pytest", *config.args, "-p", "no:cacheprovider"]
        self.process = subprocess.Popen(
            [
                *command,
                f"--tb={config.option.tbstyle}",
                *["--everything"] * config.getoption("--everything"),
                "--serve-tests",
                plugin,
                *map(str, descriptors),
            ],
            cwd=config.invocation_params.dir,
            env=environment_with_test_plugins(),
            pass_fds=descriptors,
            stdout=self.log,
            stderr=subprocess.STDOUT,
        )
        requests.close()
        reports.close()

    def run(self, item):
        self.requests.send((item.path, item.nodeid))
        if not self.reports.poll(TIMEOUT_SECONDS):
            self.process.kill()
        return self.reports.recv()

    def close(self):
        """Returns what went wrong, if the process did not end well."""
        self.requests.close()
        status = self.process.wait()
        self.log.seek(0)
        with self.log:
            return status and f"The test process ended with status {status}:\n{self.log.read()}"


class Workers:
    def __init__(self, config):
        self.config = config
        self.running = {}

    def run(self, item, plugin):
        if plugin not in self.running:
            self.running[plugin] = Worker(self.config, plugin)
        try:
            reports = self.running[plugin].run(item)
        except (EOFError, BrokenPipeError):
            cause = self.running.pop(plugin).close()
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", cause, "call")]
        restore = self.config.hook.pytest_report_from_serializable
        return [restore(config=self.config, data=report) for report in reports]

    def close(self):
        problems = [problem for worker in self.running.values() if (problem := worker.close())]
        assert not problems, "\n".join(problems)


@functools.cache
def children(collector):
    report = collect_one_node(collector)
    assert not report.failed, report.longreprtext
    return report.result


def tests_in(path, nodes):
    """Imports no other file: all of them take longer than most plugins' tests."""
    for node in nodes:
        if path.is_relative_to(node.path):
            yield from [node] if isinstance(node, pytest.Item) else tests_in(path, children(node))


class RootOpener:
    """pytest forgets the fixtures of a named folder that is still unopened when collection ends."""

    def pytest_collectreport(self, report):
        for node in report.result:
            if isinstance(node, pytest.Directory):
                children(node)


def serve(session, requests, reports):
    for descriptor in (requests, reports):
        os.set_inheritable(int(descriptor), False)
    requests, reports = Connection(int(requests)), Connection(int(reports))
    session.config.pluginmanager.register(RootOpener())
    config, roots = session.config, session.perform_collect(genitems=False)
    while True:
        try:
            path, nodeid = requests.recv()
        except EOFError:
            return
        item = next(item for item in tests_in(path, roots) if item.nodeid == nodeid)
        session.testscollected += 1  # Or pytest would end with the status for "no tests".
        done = runtestprotocol(item, log=False)
        reports.send(
            [config.hook.pytest_report_to_serializable(config=config, report=r) for r in done]
        )
