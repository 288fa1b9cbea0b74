"""A test that takes ``device`` runs once on each bundled plugin, in that plugin's own process.

``@pytest.mark.devices("npu")`` names other plugins; a module in ``tests/plugins`` is one too. The
process that pytest starts never activates a device. For a fresh interpreter, see ``processes``.
"""

import os
import shutil

import pytest
from processes import ROOT
from workers import Workers, serve

import devicehub

BUNDLED = ("cpu_ref", "npu")
# On the emulator, a missing wait between streams shows only in its late order.
os.environ.setdefault("DEVICEHUB_EMULATOR", "order=late")
# Last, so that it hides no other sitecustomize.
paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "tests" / "startup")])
os.environ["PYTHONPATH"] = os.pathsep.join(paths)
WORKERS = pytest.StashKey[Workers]()


def pytest_addoption(parser):
    parser.addoption("--serve-tests", nargs=3, help="(internal) plugin and two file descriptors")
    parser.addoption("--everything", action="store_true", help="all samples where CI takes a part")


def pytest_configure(config):
    config.addinivalue_line("markers", "devices(*names): the plugins that the test runs on")
    config.stash[WORKERS] = Workers(config)


def pytest_unconfigure(config):
    config.stash[WORKERS].close()


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("devices")
        metafunc.parametrize("device", marker.args if marker else BUNDLED, indirect=True)


def pytest_collection_modifyitems(items):
    """The emulator's many short files come last, so that neither core waits long at the end."""
    items.sort(key=lambda item: item.nodeid.startswith("tests/emulator/"))


@pytest.fixture
def device(request):
    """The active device. A fallback is an error unless the test calls ``use`` to allow it."""
    # An example in the manual turns this off, and tests share their process.
    options = {"keep_executors": True} if request.param == "npu" else {}
    return devicehub.use(request.param, fallback="error", **options)


@pytest.fixture
def everything(request):
    """False in CI, which takes a part of the longest tests."""
    return request.config.getoption("--everything")


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the first release's docs and headers, and what it stored: see ``released/``."""
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(ROOT / "tests" / "released" / "0.1.0.tar.gz", folder)
    return folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection(session):
    if address := session.config.getoption("--serve-tests"):
        devicehub.use(address[0])
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if address := session.config.getoption("--serve-tests"):
        serve(session, *address[1:])
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    if "device" not in getattr(item, "fixturenames", ()):
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in item.config.stash[WORKERS].run(item, item.callspec.params["device"]):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    # What a test in this process set up was kept on the assumption that this one would use it.
    item.session._setupstate.teardown_exact(nextitem)
    return True
