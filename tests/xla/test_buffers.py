"""The core's side of typed buffers, on the NumPy plugin of docs/buffers.md."""

import re

import pytest
from processes import ROOT, declare_plugins, environment, run_code, run_on

PAGE = (ROOT / "docs" / "buffers.md").read_text()
#: Notes what the core asks for, and spoils each donated buffer as a runtime may.
WATCHING = """
import weakref

uploads, graphs, alive = [], [], weakref.WeakValueDictionary()
plain_upload, plain_compile = Arrays.upload, compile_graph


def own(array):
    array = np.array(array)
    alive[id(array)] = array
    return array


def upload(self, card, data, dtype):
    uploads.append((card, len(data), dtype))
    return own(plain_upload(self, card, data, dtype))


def compile_graph(module):
    function = plain_compile(module)
    graphs.append(module)
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]

    def run(*given):
        for node, x in zip(inputs, given, strict=True):
            due = node.meta["val"]
            if hasattr(due, "shape"):
                assert (x.shape, x.dtype) == (due.shape, numpy_dtype(due.dtype))
        results = [own(result) for result in function(*given)]
        for node, x in zip(inputs, given):
            if node.meta.get("donated"):
                x.view(np.uint8)[:] = 0xA5
        return results

    return run


Arrays.upload = upload
"""


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buffers")
    source = re.search(r"```python\n(.*?)```", PAGE, re.S)[1]
    (folder / "arrays.py").write_text(source + WATCHING)
    (folder / "lacking.py").write_text(source + "del OPERATORS['aten::permute']")
    declare_plugins(folder, arrays="arrays", lacking="lacking")
    return environment(folder, ROOT / "tests")


def test_views_writes_and_copies_agree_with_the_cpu(env):
    code = """
        from xla.random_programs import check

        for seed in range(30):
            check(device, seed, 40, scale=1 if seed % 5 else 1000)
    """
    run_on("arrays", code, {"fallback": "error"}, env=env)


def test_what_the_plugin_is_asked(env):
    code = """
        import threading
        from arrays import alive, graphs, uploads

        x = torch.arange(20.0).view(4, 5).to("arrays:1")
        assert not uploads and torch.arrays.memory_allocated(1) == 512
        x[1:3].mul_(0.5)
        assert uploads == [(1, 80, torch.float32)] and graphs[0].meta["card"] == 1
        names = [node.target.__name__ for node in graphs[0].graph.nodes if node.op[0] == "c"]
        assert [name for name in names if name != "view.default"] == [
            "slice.Tensor", "full.default", "mul.Tensor", "slice_scatter.default"
        ]
        for rate in (0.25, 3.0, -2.0):
            x[1:3].mul_(rate)
        assert len(graphs) == 1 and x[1, 1].item() == -4.5

        # A clone shares the buffer, which dies with the last storage that holds it.
        y = x.clone()
        del x
        assert len(alive) == 1
        del y
        assert not alive and torch.arrays.memory_reserved(1) == 0

        # A loop over rows stops compiling, and threads that write different rows lose nothing.
        rows = torch.zeros(200, 3, device=device)
        compiled = len(graphs)
        threads = [
            threading.Thread(target=lambda k=k: [rows[i].add_(i) for i in range(k, 200, 4)])
            for k in range(4)
        ]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert len(graphs) - compiled <= 6
        assert torch.equal(rows.cpu(), torch.arange(200.0)[:, None].expand(200, 3))

        # A view as bool leaves other bytes as they are.
        data = torch.tensor([7, 0, 1, 200], dtype=torch.uint8).to(device)
        data.view(torch.bool)[1:2].fill_(True)
        assert data.tolist() == [7, 1, 1, 200]

        # A dtype that the runtime lacks still works, on the CPU.
        devicehub.use("arrays", fallback="allow")
        halves = torch.arange(6.0).bfloat16().view(2, 3)
        assert torch.equal((halves.to(device).T[1:] * 2).cpu(), halves.T[1:] * 2)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**40, device=device)
    """
    run_on("arrays", code, {"fallback": "error"}, env=env)


def test_a_missing_operator_is_named(env):
    done = run_code("import devicehub; devicehub.use('lacking')", env=env, check=False)
    assert "has typed buffers" in done.stderr and "operators aten::permute." in done.stderr
