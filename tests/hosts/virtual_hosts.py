"""Run a command as a job on virtual hosts, whose links are real TCP at the rates that you choose.

    python tests/hosts/virtual_hosts.py --hosts 4 --rate 1000 --slow 0-1 -- collectives calibrate -o c.json

Each host is a set of Linux namespaces, plugged into one switch. They cannot reach any other network, and they
end with the job. It needs iproute2, util-linux, and root or unprivileged user namespaces. The status is the
job's, or 77 where the hosts cannot be built.

MPICH's launcher starts the ranks. With --tcp they get torch's variables instead, and cannot load MPI.
"""

import argparse
import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
from itertools import permutations
from pathlib import Path

UNAVAILABLE = 77
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
SANDBOX = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
SANDBOX += ["--map-root-user"] * (os.geteuid() != 0)
SPACES = Path("/run/netns")  # a private mount inside the sandbox


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--hosts", type=int, default=2)
    add("--ranks-per-host", type=int, default=1)
    add("--rate", type=float, default=1000, metavar="MBIT", help="of each host's NIC (default: 1000)")
    add("--slow", action="append", default=[], metavar="A-B", help="a slow pair of hosts; may be repeated")
    add("--slow-rate", type=float, default=100, metavar="MBIT", help="default: 100")
    add("--traffic", type=Path, metavar="FILE", help="save the bytes sent, as JSON [source][destination]")
    add("--tcp", action="store_true", help="start the ranks without MPI")
    add("--inside", action="store_true", help=argparse.SUPPRESS)
    add("command", nargs="+")
    arguments = parser.parse_args()
    if not (1 <= arguments.hosts <= 64 and arguments.ranks_per_host >= 1):
        parser.error("there must be 1 to 64 hosts, each with at least one rank")
    if not (arguments.rate >= 1 and arguments.slow_rate >= 1):
        parser.error("a rate must be at least 1 Mbit/s")
    if unknown := set(arguments.slow) - {f"{a}-{b}" for a, b in permutations(range(arguments.hosts), 2)}:
        parser.error(f"--slow takes two different hosts, as in 0-1, not {unknown.pop()!r}")
    return arguments


def obstacle() -> str | None:
    """Why this machine cannot build the hosts, if it cannot."""
    for tool in ("unshare", "nsenter", "ip", "tc", "mpiexec"):
        if not shutil.which(tool, path=PATH):
            return f"{tool} is not installed"
    environment = os.environ | {"PATH": PATH}
    if b"HYDRA" not in subprocess.run(["mpiexec", "--version"], capture_output=True, env=environment).stdout:
        return "mpiexec is not MPICH's"
    probe = """mount -t tmpfs none /run; ip netns add a; ip netns exec a true
        ip link add switch type bridge; ip link add nic type veth; tc qdisc add dev nic root handle 1: htb
        tc filter add dev nic protocol ip u32 match u8 0 0 flowid 1:1"""
    tried = subprocess.run([*SANDBOX, "sh", "-ec", probe], capture_output=True, text=True, env=environment)
    return (
        f"namespaces with shaped links are not allowed: {tried.stderr.strip()}" if tried.returncode else None
    )


def call(line: str) -> str:
    return subprocess.run(line.split(), check=True, stdout=subprocess.PIPE, text=True).stdout


def address(host: int) -> str:
    return f"192.0.2.{host + 1}"


def add_host(host: int) -> str:
    """Returns the words that run a command on it."""
    name = f"node{host}"
    call(f"ip netns add {name}")
    call(f"ip link add port{host} master switch up type veth peer name nic netns {name}")
    for words in (f"address add {address(host)}/24 dev nic", "link set lo up", "link set nic up"):
        call(f"ip -n {name} {words}")
    # UCX takes ranks that share an IPC namespace for neighbours, and would bypass the network.
    files = {kind: SPACES.with_name(f"{name}.{kind}") for kind in ("ipc", "uts")}
    for file in files.values():
        file.touch()
    spaces = " ".join(f"--{kind}={file}" for kind, file in files.items())
    call(f"unshare {spaces} hostname {name}")
    return f"ip netns exec {name} nsenter {spaces}"


def shape(host: int, arguments: argparse.Namespace) -> None:
    """One class for the NIC, and under it one for each peer, which limits that link and counts its bytes."""

    def add_class(parent: str, name: str, sure: float, most: float) -> None:
        burst = max(int(most * 250), 1 << 16)  # 2 ms of traffic, and at least one offloaded segment
        limits = f"rate {sure}mbit ceil {most}mbit burst {burst} cburst {burst} quantum 65536"
        call(f"tc -n node{host} class add dev nic parent {parent} classid {name} htb {limits}")

    call(f"tc -n node{host} qdisc add dev nic root handle 1: htb")
    add_class("1:", "1:100", arguments.rate, arguments.rate)
    for peer in range(arguments.hosts):
        slow = {f"{host}-{peer}", f"{peer}-{host}"} & set(arguments.slow)
        rate = min(arguments.rate, arguments.slow_rate) if slow else arguments.rate
        add_class("1:100", f"1:{peer + 1}", rate / arguments.hosts, rate)
        match = f"match ip dst {address(peer)} flowid 1:{peer + 1}"
        call(f"tc -n node{host} filter add dev nic parent 1: protocol ip u32 {match}")


def bytes_sent(host: int, hosts: int) -> list[int]:
    listing = call(f"tc -n node{host} -s class show dev nic")
    counters = dict(re.findall(r"class htb 1:(\d+) .*?Sent (\d+) bytes", listing, re.DOTALL))
    return [int(counters[str(peer + 1)]) for peer in range(hosts)]


def run_over_mpi(entries: list[str], each: int, command: list[str]) -> int:
    """The launcher stays out here and forks the ranks, so its own traffic is not counted. The loopback
    addresses only tell it which ranks share a host."""
    seats = ",".join(f"127.0.1.{host + 1}:{each}" for host in range(len(entries)))
    groups = [word for entry in entries for word in (":", "-n", str(each), *entry.split(), *command)]
    launcher = ["mpiexec", "-launcher", "fork", "-localhost", "127.0.0.1", "-hosts", seats]
    return subprocess.run([*launcher, *groups[1:]]).returncode


def run_over_tcp(entries: list[str], each: int, command: list[str]) -> int:
    size = len(entries) * each
    common = os.environ | {
        "WORLD_SIZE": str(size),
        "LOCAL_WORLD_SIZE": str(each),
        "MASTER_ADDR": address(0),
        "MASTER_PORT": "29500",
        "COLLECTIVES_SECRET": secrets.token_hex(),
        "MPI4PY_LIBMPI": "no-such-library",
    }
    ranks = [
        subprocess.Popen(
            [*entries[rank // each].split(), *command],
            env=common | {"RANK": str(rank), "LOCAL_RANK": str(rank % each)},
        )
        for rank in range(size)
    ]
    return next(filter(None, [rank.wait() for rank in ranks]), 0)


def run_job(arguments: argparse.Namespace) -> int:
    hosts = range(arguments.hosts)
    call(f"mount -t tmpfs none {SPACES.parent}")
    call("ip link set lo up")
    call("ip link add switch up type bridge")
    entries = [add_host(host) for host in hosts]
    for host in hosts:
        shape(host, arguments)
    for host in hosts:  # UCX passes over an interface that is not yet running
        while "state UP" not in call(f"ip -n node{host} link show nic"):
            pass
    run = run_over_tcp if arguments.tcp else run_over_mpi
    status = run(entries, arguments.ranks_per_host, arguments.command)
    if arguments.traffic:
        arguments.traffic.write_text(json.dumps([bytes_sent(host, len(hosts)) for host in hosts]) + "\n")
    return status


def main() -> int:
    arguments = parse_arguments()
    if arguments.inside:
        if os.getpid() != 1:
            sys.exit("--inside would change this machine's own network. Leave it out.")
        return run_job(arguments)
    if reason := obstacle():
        print(f"cannot build virtual hosts: {reason}", file=sys.stderr)
        return UNAVAILABLE
    for number in (signal.SIGINT, signal.SIGTERM):  # `run` then kills the sandbox, and all that is in it
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    inner = [*SANDBOX, sys.executable, __file__, "--inside", *sys.argv[1:]]
    return subprocess.run(inner, env=os.environ | {"PATH": PATH}).returncode


if __name__ == "__main__":
    sys.exit(main())
