"""torch.compile round calls of `torch.distributed`."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from check_tools import all_gather_single, everyone, reduce_scatter_single, same, slow, values
from checks_training import network, train
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel as DDP

import collectives as cc

OUR_FOLDERS = tuple(str(Path(cc.__file__).parents[1] / name) for name in ("collectives", "comm", "topology"))


@contextmanager
def nothing_of_ours_is_traced():
    """Dynamo makes one translator for each function that it compiles or inlines."""
    translator, files = torch._dynamo.symbolic_convert.InstructionTranslatorBase, set()
    run = translator.run

    def spy(self):
        files.add(self.f_code.co_filename)
        return run(self)

    torch.compiler.reset()
    with mock.patch.object(translator, "run", spy):
        yield
    assert files, "nothing was compiled"
    assert [name for name in files if name.startswith(OUR_FOLDERS)] == []


def compiled_ddp_matches_one_process(comm, backend, hook=None):
    model = DDP(network(seed=comm.rank))
    if hook:
        model.register_comm_hook(None, hook)
    with nothing_of_ours_is_traced():
        weights = train(torch.compile(model, backend=backend), comm.rank, comm.size)
    torch.testing.assert_close(weights, train(network()))


def check_compiled_ddp(comm):
    compiled_ddp_matches_one_process(comm, "eager")


@slow
def check_compiled_ddp_with_aot_autograd_and_a_hook(comm):
    compiled_ddp_matches_one_process(comm, "aot_eager", default_hooks.allreduce_hook)


@slow
def check_a_compiled_training_step(comm):
    """Here backward, and so DDP's calls from C++, run inside the compiled function too."""
    with nothing_of_ours_is_traced():
        weights = torch.compile(train, backend="eager")(DDP(network()), comm.rank, comm.size)
    torch.testing.assert_close(weights, train(network()))


def broadcast_and_reduce_in_the_background(x):
    first, total = x * 3, -x  # Inductor may give `x` itself for a plain copy such as `x + 0`
    dist.broadcast(first, 0)
    work = dist.all_reduce(total, async_op=True)
    doubled = first * 2
    work.wait()
    return doubled + total


def check_calls_in_a_compiled_function(comm):
    with nothing_of_ours_is_traced():
        compiled = torch.compile(broadcast_and_reduce_in_the_background, backend="eager")
        for _ in range(2):
            same(compiled(values(comm.rank, 3)), 6 * values(0, 3) - everyone(comm, 3).sum(0))


def calls_that_torch_can_put_in_a_graph(x):
    n = dist.get_world_size()
    total, gathered, share, exchanged = x + 0, x.new_empty(n * n), x.new_empty(1), x.new_empty(n)
    dist.all_reduce(total)
    all_gather_single(gathered, x)
    reduce_scatter_single(share, x)
    dist.all_to_all_single(exchanged, x)
    return [total, gathered, share, exchanged]


def calls_that_break_the_graph(x):
    n, rank = dist.get_world_size(), dist.get_rank()
    total, gathered, share, before = x + 0, [x * 0 for _ in range(n)], x * 0, x * 0
    group, ranks = dist.new_group(), [None] * n
    dist.reduce(total, 0)
    dist.broadcast(total, 0, group, async_op=True).get_future().wait()
    dist.gather(x, gathered if rank == 0 else None, 0)
    dist.scatter(share, gathered if rank == 0 else None, 0)
    ops = [dist.P2POp(dist.isend, x, (rank + 1) % n), dist.P2POp(dist.irecv, before, (rank - 1) % n)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    dist.all_gather_object(ranks, rank)
    dist.barrier()
    dist.destroy_process_group(group)
    return [total + 0, share, before, torch.tensor(ranks)]


@slow
def check_every_call_gives_the_same_when_compiled(comm):
    x = values(comm.rank, comm.size)
    for function, options in [
        (calls_that_torch_can_put_in_a_graph, {"backend": "aot_eager", "fullgraph": True}),
        (calls_that_torch_can_put_in_a_graph, {"backend": "inductor", "fullgraph": True}),
        (calls_that_break_the_graph, {"backend": "aot_eager"}),
        (broadcast_and_reduce_in_the_background, {"backend": "inductor"}),
    ]:
        eager = [function(x), function(x + 1)]
        with nothing_of_ours_is_traced():
            compiled = torch.compile(function, **options)
            same([compiled(x), compiled(x + 1)], eager)
