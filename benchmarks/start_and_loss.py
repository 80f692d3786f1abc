"""How long a job without MPI takes to start, and to hear that a rank was killed.

python benchmarks/start_and_loss.py --ranks 16
"""

import argparse
import os
import signal
import socket
import statistics
import subprocess
import sys
import time

import numpy as np

import collectives as cc

IMPORT_SECONDS = 0.4  # given to each rank before the clock starts


def play(rank: int, size: int, port: int, start: float) -> None:
    """Prints the seconds until all ranks had met, and from the last rank's death until this one knew."""
    time.sleep(start - time.monotonic())
    comm = cc.init("tcp", address=f"127.0.0.1:{port}", rank=rank, size=size)
    cc.barrier(comm)
    started, x = time.monotonic() - start, np.zeros(1000)
    death = cc.broadcast_object(comm, time.monotonic() + 0.5)
    try:
        while rank < size - 1 or time.monotonic() < death:
            cc.all_reduce(comm, x)
        os.kill(os.getpid(), signal.SIGKILL)
    except cc.PeerLostError as error:
        assert error.lost_ranks == [size - 1], error
        os.write(1, f"{started} {time.monotonic() - death}\n".encode())
        time.sleep(0.5)  # an exit would take the core from ranks that have yet to hear


def run_job(size: int) -> list[float]:
    """The slowest rank's two times."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = time.monotonic() + IMPORT_SECONDS * size
    commands = [
        [sys.executable, __file__, "--play", *map(str, (rank, size, port, start))] for rank in range(size)
    ]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    lines = [rank.communicate(timeout=120)[0] for rank in ranks][:-1]
    return [max(map(float, column)) for column in zip(*map(str.split, lines), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--jobs", type=int, default=5)
    parser.add_argument("--play", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.play:
        rank, size, port, start = arguments.play
        return play(int(rank), int(size), int(port), float(start))
    results = [run_job(arguments.ranks) for _ in range(arguments.jobs)]
    for name, times in zip(("init", "a kill is known"), zip(*results, strict=True), strict=True):
        print(f"{name}: median {statistics.median(times):.3f} s, worst {max(times):.3f} s")


if __name__ == "__main__":
    main()
