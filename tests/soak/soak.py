"""Seeded, mixed operations with random delays, every result checked against NumPy.

    mpirun -n 3 python tests/soak/soak.py --operations 1000000
    mpirun -n 3 python tests/soak/soak.py --operations 0 --cycles 5000

All ranks draw the same plan from the seed, and each can work out every other rank's input. The run fails
on a wrong value, or if memory, descriptors, mappings or threads grow after its first half.
"""

import argparse
import gc
import random
import threading
import time

import ml_dtypes  # noqa: F401 (gives NumPy the name bfloat16)
import numpy as np
import psutil

import collectives as cc

DTYPES = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint16", "complex64"]
ALGORITHMS = [None, None, None, None, "ring", "tree", "all_to_all", "native"]
FOLDS = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max}
LONGEST = 1 << 18  # elements
LEEWAY_MIB = 24  # for the allocator's own ups and downs

# Small whole numbers, whose sums and products over a few ranks are exact in any order and dtype.
_NUMBERS = np.random.default_rng(0).integers(-2, 3, 2 * LONGEST + 4096)
NUMBERS = {dtype: (abs(_NUMBERS) if dtype == "uint16" else _NUMBERS).astype(dtype) for dtype in DTYPES}


class Soak:
    def __init__(self, comm, seed):
        self.comm = comm
        self.plan = random.Random(seed)  # the same on every rank
        self.whim = random.Random(f"{seed} {comm.rank}")  # delays and layouts, which may differ
        self.pending = []
        self.operations = [getattr(self, name) for name in vars(Soak) if name.startswith("do_")]
        self.operations += [self.do_all_reduce] * 3

    def run(self, count):
        for number in range(count):
            if self.whim.random() < 0.002:
                time.sleep(self.whim.expovariate(500))
            operation = self.plan.choice(self.operations)
            try:
                operation()
            except AssertionError as error:
                error.add_note(f"in {operation.__name__}, number {number} of its stretch")
                raise
        self.settle()

    def settle(self):
        while self.pending:
            handle, want = self.pending.pop()
            check(handle.wait(), want)

    def inputs(self, uneven=False):
        """One array for each rank."""
        plan = self.plan
        dtype, columns = plan.choice(DTYPES), plan.choice([(), (), (1,), (3,), (2, 2)])
        width, most = int(np.prod(columns)), LONGEST if plan.random() < 0.02 else 1024
        lengths = [int(most ** plan.random()) // width for _ in range(self.comm.size if uneven else 1)]
        starts = [plan.randrange(LONGEST) for _ in range(self.comm.size)]
        return [
            NUMBERS[dtype][start : start + rows * width].reshape(rows, *columns)
            for start, rows in zip(starts, lengths * self.comm.size, strict=False)
        ]

    def laid_out(self, array):
        layout = self.whim.randrange(8)
        if layout == 0:
            return np.array(array, order="F")
        if layout == 1:
            return array[::-1].copy()[::-1]
        if layout == 2:
            return np.repeat(array, 2, axis=0)[::2]
        if layout == 3 and array.dtype.kind in "fiuc":
            return array.astype(array.dtype.newbyteorder())
        return array.copy()

    def reduction(self):
        arrays = self.inputs()
        dtype = arrays[0].dtype
        op = self.plan.choice(["sum", "prod"] if dtype.kind == "c" else list(FOLDS))
        wide = np.array(arrays, complex if dtype.kind == "c" else float)
        return self.laid_out(arrays[self.comm.rank]), op, FOLDS[op](wide, axis=0).astype(dtype)

    def finish(self, call, want, *arguments, **options):
        """Make a call that takes `algorithm`, now or in the background."""
        if algorithm := self.plan.choice(ALGORITHMS):
            options["algorithm"] = algorithm
        if self.whim.random() < 0.03:
            self.pending.append((call(self.comm, *arguments, **options, async_op=True), want))
            if len(self.pending) > 3:
                self.settle()
        else:
            check(call(self.comm, *arguments, **options), want)

    def root(self):
        return self.plan.randrange(self.comm.size)

    def share(self, array):
        return np.array_split(array, self.comm.size)[self.comm.rank]

    def do_all_reduce(self):
        x, op, want = self.reduction()
        options = {"out": self.laid_out(np.zeros_like(want))} if self.whim.random() < 0.2 else {}
        self.finish(cc.all_reduce, want, x, op, **options)

    def do_reduce_scatter(self):
        x, op, want = self.reduction()
        self.finish(cc.reduce_scatter, self.share(want), x, op)

    def do_broadcast(self):
        arrays, root = self.inputs(), self.root()
        self.finish(cc.broadcast, arrays[root], self.laid_out(arrays[self.comm.rank]), root)

    def do_all_gather(self):
        arrays = self.inputs(uneven=self.plan.random() < 0.5)
        self.finish(cc.all_gather, np.concatenate(arrays), self.laid_out(arrays[self.comm.rank]))

    def do_all_to_all(self):
        arrays = self.inputs(uneven=True)
        mine = arrays[self.comm.rank]
        counts = [len(part) for part in np.array_split(mine, self.comm.size)]
        got = cc.all_to_all(self.comm, self.laid_out(mine), counts=counts)
        check(got, np.concatenate([self.share(array) for array in arrays]))

    def do_rooted(self):
        comm, root, kind = self.comm, self.root(), self.plan.randrange(3)
        if kind == 0:
            x, op, want = self.reduction()
            return check(cc.reduce(comm, x, op, root), want if comm.rank == root else None)
        arrays = self.inputs(uneven=True)
        x = self.laid_out(arrays[comm.rank])
        if kind == 1:
            return check(cc.gather(comm, x, root), np.concatenate(arrays) if comm.rank == root else None)
        return check(cc.scatter(comm, x if comm.rank == root else None, root), self.share(arrays[root]))

    def do_messages(self):
        comm, shift, tag = self.comm, self.root(), self.plan.randrange(32767)
        dest, source = (comm.rank + shift) % comm.size, (comm.rank - shift) % comm.size
        first, second = self.inputs(uneven=True), self.inputs(uneven=True)
        cc.send(comm, self.laid_out(first[comm.rank]), dest, tag)
        check(cc.send_recv(comm, self.laid_out(second[comm.rank]), dest, source, tag + 1), second[source])
        check(cc.recv(comm, source, tag, out=self.laid_out(np.zeros_like(first[source]))), first[source])

    def do_container(self):
        comm, groups = self.comm, [self.inputs() for _ in range(2)]
        a, b = (self.laid_out(arrays[comm.rank]) for arrays in groups)
        got = cc.all_reduce(comm, {"tensors": [a, b], "count": comm.rank + 1})
        assert got["count"] == comm.size * (comm.size + 1) // 2
        for tensor, arrays in zip(got["tensors"], groups, strict=True):
            check(tensor, sum(arrays[1:], arrays[0]))

    def do_rarities(self):
        comm, kind, token = self.comm, self.plan.randrange(8), self.plan.random()
        if kind == 0:
            assert cc.all_gather_object(comm, (token, comm.rank)) == [(token, r) for r in range(comm.size)]
        elif kind == 1 and comm.size > 1:
            x = np.full(3 + (comm.rank == 0), token)
            try:
                cc.all_reduce(comm, x)
            except cc.MismatchError:
                assert (x == token).all()
            else:
                raise AssertionError("lengths 4 and 3 were reduced")
        elif kind == 2 and token < 0.1:
            x, op, want = self.reduction()
            shared = cc.shared_zeros(comm, want.shape, want.dtype)
            shared[...] = x
            check(cc.all_reduce(comm, shared, op), want)
        else:
            cc.barrier(comm)

    def cycle(self, count):
        """Split, work a little, and close; sometimes with a message left behind, or without `close`."""
        for _ in range(count):
            colors = [self.plan.choice([0, 0, 0, 1, None]) for _ in range(self.comm.size)]
            seed, manner = self.plan.random(), self.plan.randrange(8)
            sub = self.comm.split(colors[self.comm.rank], key=-self.comm.rank)
            if sub is None:
                continue
            assert sub.size == colors.count(colors[self.comm.rank])
            inner = Soak(sub, seed)
            inner.run(2)
            inner.operations.clear()  # they refer back to it, which would delay a drop
            if manner == 0:
                cc.send(sub, NUMBERS["int8"][:100_000], (sub.rank + 1) % sub.size)
                cc.barrier(sub)
            if manner != 1:
                sub.close()


def check(got, want):
    if want is None:
        assert got is None
    else:
        assert (got.dtype.name, got.shape) == (want.dtype.name, want.shape)
        assert (got == want).all()


def resources(comm):
    """The most that any rank holds: MiB, descriptors, shared blocks and threads."""
    gc.collect()
    cc.barrier(comm)
    cc.empty_pool()
    process = psutil.Process()
    with open("/proc/self/maps") as maps:
        blocks = sum("memfd:collectives" in line for line in maps)
    mine = [process.memory_info().rss >> 20, process.num_fds(), blocks, threading.active_count()]
    return cc.all_reduce(comm, np.array(mine), "max")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--operations", type=int, default=10_000)
    parser.add_argument("--cycles", type=int, default=0, help="of split and close")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    comm = cc.init(timeout=120)
    soak, start, history = Soak(comm, arguments.seed), time.monotonic(), []
    for tenth in range(1, 11):
        operations, cycles = (total * tenth // 10 for total in (arguments.operations, arguments.cycles))
        soak.run(operations - arguments.operations * (tenth - 1) // 10)
        soak.cycle(cycles - arguments.cycles * (tenth - 1) // 10)
        history.append(resources(comm))
        if comm.rank == 0:
            counts = "{} MiB, {} descriptors, {} shared blocks, {} threads".format(*history[-1])
            seconds = time.monotonic() - start
            print(f"{operations} operations, {cycles} cycles, {seconds:.0f} s: {counts}", flush=True)
    growth = history[-1] - np.max(history[:5], axis=0)
    assert (growth <= [LEEWAY_MIB, 0, 2, 2]).all(), f"MiB, descriptors, blocks and threads grew by {growth}"


if __name__ == "__main__":
    main()
