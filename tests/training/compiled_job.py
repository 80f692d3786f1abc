"""Calls the package from compiled functions. Run with "early" to import it before Dynamo, or "late"."""

import sys
import warnings

if sys.argv[1] == "early":
    import collectives as cc

    cc.all_reduce, cc.all_gather, cc.init  # noqa: B018 (loads them)

import torch
from torch import nn
from torch._dynamo import symbolic_convert

import collectives as cc

warnings.simplefilter("error", UserWarning)
comm = cc.init()
graphs, traced = [], set()
translate = symbolic_convert.InstructionTranslatorBase.__init__


def note_traced(self, *args, **options):
    translate(self, *args, **options)
    traced.add(self.f_globals.get("__name__", ""))


symbolic_convert.InstructionTranslatorBase.__init__ = note_traced


def compiled(function):
    return torch.compile(function, backend=lambda graph, inputs: graphs.append(graph) or graph)


def communicate(x):
    x = x * 2
    cc.all_reduce(comm, x)
    handle = cc.all_reduce(comm, x.sin(), "mean", async_op=True)
    x = x + handle.wait() + cc.all_reduce(comm, {"x": x.cos(), "n": 1})["x"]
    cc.barrier(comm)
    x = cc.reduce_scatter(comm, cc.all_gather(comm, cc.broadcast(comm, x.tanh())) + comm.rank)
    x = cc.send_recv(comm, x * 3, (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size)
    for item in cc.lockstep(comm, [1, 2]):
        x = x + item + sum(cc.all_gather_object(comm, comm.rank))
    comm.sync()
    return x


def train(compile_step, compile_model, overlap):
    torch.manual_seed(0)
    model = cc.SyncBatchNorm.convert(comm, nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    forward = compile_model(model)
    cc.broadcast_state(comm, forward, optimizer)
    sync = cc.GradientSync(comm, forward, overlap=overlap)

    @compile_step
    def step(x):
        optimizer.zero_grad()
        with sync(count=len(x)):
            cc.all_gather(comm, forward(x).sin(), differentiable=True).square().sum().backward()
        optimizer.step()

    for number in range(3):
        step((torch.arange(12.0).view(4, 3) + comm.rank + number).sin())
    return model.state_dict()


for length in (4, 4, 6):
    x = torch.arange(float(length)) + comm.rank
    torch.testing.assert_close(compiled(communicate)(x), communicate(x))


def eager(function):
    return function


for ways in [(compiled, eager, False), (compiled, eager, True), (eager, compiled, False)]:
    torch.testing.assert_close(train(*ways), train(eager, eager, False))

assert graphs and "__main__" in traced
assert {name.partition(".")[0] for name in traced} <= {"__main__", "torch", "typing"}, traced
print("compiled")
