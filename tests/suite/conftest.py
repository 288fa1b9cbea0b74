import json

import faulty
import processes
import pytest
from suite.forking import Commands

from devicehub.suite.report.results import Report


@pytest.fixture(scope="session")
def declarations(tmp_path_factory):
    file = tmp_path_factory.mktemp("declaring") / "declarations.json"
    file.write_text("{}")
    return file


@pytest.fixture(scope="session")
def commands(declarations):
    folder = declarations.parent
    processes.declare_plugins(folder, declaring="suite.declaring", opaque="plugins.opaque")
    processes.declare_plugins(folder, graphed="graphed", miscompiled="miscompiled")
    environment = faulty.environment(
        DECLARATIONS=str(declarations), DEVICEHUB_EMULATOR="sanitize=1"
    )
    environment["PYTHONPATH"] += f":{folder}:{processes.TEST_PLUGINS}"
    commands = Commands(environment)
    yield commands
    commands.close()


@pytest.fixture
def declare(declarations):
    """Sets what the plugin ``declaring`` says of itself."""
    yield lambda **declared: declarations.write_text(json.dumps(declared, default=str))
    declarations.write_text("{}")


@pytest.fixture
def suite(commands, tmp_path):
    """Runs ``devicehub test``, and returns the status, the output and the report."""

    def run(device, *arguments):
        file = tmp_path / "report.json"
        status, output = commands.run("test", "-d", device, "-j1", "--json", file, *arguments)
        assert status in (0, 1), output
        return status, output, Report.load(file)

    return run
