"""``pytest --devicehub NAME``, as somebody else's project meets it."""

import processes


def run_pytest(folder, test, *arguments, conftest=""):
    (folder / "conftest.py").write_text(conftest)
    (folder / "test_theirs.py").write_text(test)
    return processes.run("-m", "pytest", "-rs", "-Werror", *arguments, cwd=folder, check=False)


def test_the_device_is_active_before_conftest(tmp_path):
    done = run_pytest(
        tmp_path,
        "import pytest, torch, devicehub\n"
        "def test_device(devicehub_device):\n"
        "    assert torch.ones(2, device=devicehub_device).sum().item() == 2\n"
        "    with pytest.raises(devicehub.FallbackError):\n"
        "        torch.linalg.eigvals(torch.eye(3).to(devicehub_device))\n",
        *("--devicehub", "npu", "--devicehub-fallback", "error"),
        conftest="import torch, torch_npu\nassert torch.npu.is_available()\n",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed" in done.stdout
    assert "devicehub: npu" in done.stdout


def test_without_the_option_nothing_is_loaded(tmp_path):
    done = run_pytest(
        tmp_path,
        "import sys\n"
        "def test_device(devicehub_device): raise AssertionError\n"
        "def test_light():\n"
        "    assert 'devicehub.pytest_plugin' in sys.modules\n"
        "    assert not {'torch', 'devicehub_npu', 'devicehub.suite'} & set(sys.modules)\n",
    )
    assert "1 passed, 1 skipped" in done.stdout, done.stdout
    assert "pass --devicehub NAME" in done.stdout


def test_an_unknown_device_is_a_usage_error(tmp_path):
    done = run_pytest(tmp_path, "", "--devicehub", "npo")
    assert done.returncode == 4
    assert "Did you mean 'npu'?" in done.stderr
    assert "Traceback" not in done.stderr


def test_devicehub_run_draws_no_warning_from_pytest(tmp_path):
    """pytest rewrites the packages that a plugin's wheel lists. An editable install lists none."""
    info = tmp_path / "as_a_wheel-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: as_a_wheel\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[pytest11]\ndevicehub = devicehub.pytest_plugin\n")
    packages = ("devicehub", "devicehub_cpu_ref", "devicehub_npu")
    (info / "RECORD").write_text("".join(f"{package}/__init__.py,,\n" for package in packages))
    (tmp_path / "test_theirs.py").write_text("def test_nothing_else(): assert True\n")
    for plugin in ("cpu_ref", "npu"):
        command = ("run", "-d", plugin, "-m", "pytest", "-Werror")
        assert "1 passed" in processes.run_devicehub(*command, cwd=tmp_path).stdout
