import faulty
import pytest
from suite.forking import Commands

from devicehub.suite.report import Report


@pytest.fixture(scope="session")
def commands():
    commands = Commands(faulty.environment())
    yield commands
    commands.close()


@pytest.fixture
def suite(commands, tmp_path):
    """Runs ``devicehub test``, and returns the status, the output and the report."""

    def run(device, *arguments):
        file = tmp_path / "report.json"
        status, output = commands.run("test", "-d", device, "-j1", "--json", file, *arguments)
        assert status in (0, 1), output
        return status, output, Report.load(file)

    return run
