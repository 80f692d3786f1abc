"""The time from `kill -9` of one rank until all the others have finished another step, under three launchers.

python benchmarks/recovery.py --ranks 4 --with collectives torchrun torchft

torchft's lighthouse has the settings of its README, or another join timeout from JOIN_MS. torchft listens on
all interfaces, so it runs in a network namespace that has only loopback, which needs root or user namespaces.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import collectives as cc

KILL_AT, STEPS = 20, 30
KILLED = "killed"


def make_model() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def backward(model: nn.Module) -> None:
    model(torch.randn(32, 64)).square().mean().backward()


def with_collectives(folder: Path) -> Iterator[int]:
    """Like its neighbours, it yields the index of each step that it has finished."""
    model, optimizer = make_model()
    job = cc.Elastic(model, optimizer)
    sync = cc.GradientSync(job.comm, model)
    for step in job.steps(STEPS):
        with step:
            optimizer.zero_grad()
            with sync():
                backward(model)
        if step.committed:
            optimizer.step()
            yield step.index


def with_torchrun(folder: Path) -> Iterator[int]:
    """At its best: it has saved just before the kill, so no work is lost."""
    model, optimizer = make_model()
    checkpoint, start = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        model.load_state_dict(torch.load(checkpoint))
        start = KILL_AT + 1
    restart = os.environ["TORCHELASTIC_RESTART_COUNT"]  # the launcher's store has the last start's keys
    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("gloo", f"file://{folder}/store{restart}", **place)  # type: ignore[arg-type]
    wrapped = nn.parallel.DistributedDataParallel(model)
    for index in range(start, STEPS):
        optimizer.zero_grad()
        backward(wrapped)
        optimizer.step()
        if index == KILL_AT and dist.get_rank() == 0:
            torch.save(model.state_dict(), checkpoint)
        yield index
    dist.barrier()
    os._exit(0)  # an orderly end can hang after a restart


def with_torchft(folder: Path) -> Iterator[int]:
    import torchft  # type: ignore[import-not-found]

    model, optimizer = make_model()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # type: ignore[attr-defined]
    place = {"rank": 0, "world_size": 1, "store_addr": "127.0.0.1", "store_port": store.port}
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(), model.load_state_dict, model.state_dict, 1, hostname="127.0.0.1", **place
    )
    wrapped, guarded = torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, optimizer)
    (folder / f"ready{os.environ['RANK']}").touch()
    while len(list(folder.glob("ready*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.01)
    while (index := manager.current_step()) < STEPS:
        guarded.zero_grad()
        backward(wrapped)
        guarded.step()
        if manager.current_step() > index:
            yield index


TRAINERS = {"collectives": with_collectives, "torchrun": with_torchrun, "torchft": with_torchft}


def be_a_rank(name: str, folder: Path) -> None:
    torch.set_num_threads(1)
    rank, has_reported = os.environ["RANK"], False
    for index in TRAINERS[name](folder):
        if index == KILL_AT and rank == "0":
            (folder / KILLED).write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        if index > KILL_AT and not has_reported:
            has_reported = bool((folder / f"resumed{rank}").write_text(str(time.monotonic())))


def beside_lighthouse(command: list[str]) -> None:
    from torchft.coordination import LighthouseServer  # type: ignore[import-not-found]

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    lighthouse = LighthouseServer(
        bind="127.0.0.1:29510",
        min_replicas=1,
        quorum_tick_ms=100,
        join_timeout_ms=int(os.environ.get("JOIN_MS", 10_000)),
    )
    subprocess.run(command, env=os.environ | {"TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510"}, check=True)
    lighthouse.shutdown()


def time_recovery(name: str, ranks: int) -> float:
    launcher = [sys.executable, "-m", "collectives", "run", "-n", str(ranks)]
    if name == "torchrun":
        launcher[2:] = ["torch.distributed.run", "--max-restarts=1", f"--nproc-per-node={ranks}"]
        launcher += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    elif name == "torchft":
        launcher = [
            "unshare",
            "--net",
            "--map-root-user",
            sys.executable,
            __file__,
            "--lighthouse",
            *launcher,
        ]
    with tempfile.TemporaryDirectory() as folder:
        command = [*launcher, __file__, "--play", name, folder]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        resumed = [float(file.read_text()) for file in Path(folder).glob("resumed*")]
        if len(resumed) < ranks - 1:
            sys.exit(f"{name} did not recover:\n{done.stderr[-3000:]}")
        return max(resumed) - float(Path(folder, KILLED).read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--jobs", type=int, default=5)
    parser.add_argument(
        "--with", dest="names", nargs="+", choices=TRAINERS, default=["collectives", "torchrun"]
    )
    parser.add_argument("--play", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--lighthouse", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.play:
        return be_a_rank(arguments.play[0], Path(arguments.play[1]))
    if arguments.lighthouse:
        return beside_lighthouse(arguments.lighthouse)
    for name in arguments.names:
        times = [time_recovery(name, arguments.ranks) for _ in range(arguments.jobs)]
        print(f"{name}: median {statistics.median(times):.3f} s, worst {max(times):.3f} s", flush=True)


if __name__ == "__main__":
    main()
