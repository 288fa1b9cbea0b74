"""A trainer hands its weights to a server by handle, as verl does. It runs on any torch_npu."""

import os
import pickle

import torch
import torch_npu  # noqa: F401
from torch.multiprocessing import reductions


def new_model(card):
    return torch.nn.Sequential(torch.nn.Linear(8, 300), torch.nn.Linear(300, 1000)).to(card)


def serve(pipe):
    model = new_model("npu:0")
    for name, (rebuild, arguments) in pickle.loads(pipe.recv_bytes()).items():
        arguments = list(arguments)
        arguments[6] = 0  # the trainer's card 1 is this process's only one
        model.get_parameter(name).data = rebuild(*arguments)
    event, queued = pipe.recv(), pipe.recv()
    pipe.send(str(torch.npu.get_device_properties(0).uuid))
    event = torch.npu.Event.from_ipc_handle(torch.device("npu:0"), event)
    while (x := pipe.recv()) is not None:
        event.wait()
        pipe.send(model(torch.tensor(x).npu()).tolist())
    queued[0](*queued[1][:6], 0, *queued[1][7:]).fill_(7)
    del model
    torch.npu.synchronize()


def train():
    torch.npu.set_device(1)
    model, x = new_model("npu:1"), torch.randn(2, 8).npu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    event, table = torch.npu.Event(interprocess=True), torch.zeros(4, 4).npu()
    event.record()

    context = torch.multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "1"
    server = context.Process(target=serve, args=(theirs,), daemon=True)
    server.start()
    del os.environ["ASCEND_RT_VISIBLE_DEVICES"]
    theirs.close()
    handles = {name: reductions.reduce_tensor(x) for name, x in model.state_dict().items()}
    pipe.send_bytes(pickle.dumps(handles))
    pipe.send(event.ipc_handle())
    pipe.send(reductions.reduce_tensor(table[1:, 2]))
    assert pipe.recv() == str(torch.npu.get_device_properties(1).uuid)

    answers = []
    for _ in range(3):
        request = x.tolist()
        model(x).square().mean().backward()
        optimizer.step()
        event.record()
        event.synchronize()
        pipe.send(request)
        answers.append(pipe.recv())
        assert answers[-1] == model(x).tolist()
    assert answers[0] != answers[1] != answers[2]
    pipe.send(None)
    server.join()
    assert server.exitcode == 0
    assert table.tolist() == [[0, 0, 0, 0]] + [[0, 0, 7, 0]] * 3
    print("the writes arrived")


if __name__ == "__main__":
    train()
