import shutil

import pytest
from processes import ROOT, environment, run, run_code

TRAIN = """
    import copy, devicehub
    device = devicehub.use({name!r}, fallback="allow")
    import torch
    from torch import nn

    def losses(model, x, y):
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for _ in range(15):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            yield loss.item()

    torch.manual_seed(0)
    hidden = nn.Linear(6, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU()
    model = nn.Sequential(*hidden, nn.Linear(16, 3))
    x, y = torch.randn(24, 6), torch.randint(3, (24,))
    on_device = copy.deepcopy(model).to(device)
    with devicehub.routes() as routes:
        got = list(losses(on_device, x.to(device), y.to(device)))
    torch.testing.assert_close(got, list(losses(model, x, y)), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(on_device[1].running_var.cpu(), model[1].running_var)
    assert got[-1] < got[0] / 2
    assert set(routes.native) == {{"aten::mm"}} and "aten::mm" not in routes.fallback, routes.native
    assert routes.fallback["aten::relu"] == 15

    # The one kernel also serves out=, with resizing and strides, and what it declines still works.
    a, b, out = torch.randn(3, 4), torch.randn(4, 5), torch.empty(0, device=device)
    with devicehub.routes() as routes:
        torch.mm(a.to(device), b.to(device), out=out)
        transposed = torch.mm(a.to(device), b.to(device), out=torch.empty(5, 3, device=device).t())
        double = a.double().to(device) @ b.double().to(device)
    for result in (out, transposed, double.float()):
        torch.testing.assert_close(result.cpu(), a @ b)
    assert routes.native == {{"aten::mm.out": 2}}
    assert "it takes only float32" in routes.reasons["aten::mm"]
"""


@pytest.mark.parametrize("name", ["tiny_python", "tiny_c"])
def test_an_installed_outside_plugin_trains_a_model(name, tmp_path):
    source = shutil.copytree(ROOT / "tests" / "outside" / name, tmp_path / "source")
    site = tmp_path / "site"
    run("-m", "pip", "install", "--no-build-isolation", "--no-index", "--target", site, source)
    run_code(TRAIN.format(name=name), env=environment(site), cwd=tmp_path)
