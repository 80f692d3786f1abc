"""Starts ranks as a user's shell script would: with torch's variables, no store, no secret and no MPI.

    python plain_launcher.py N COMMAND...

It passes signals on, and ends no rank by itself. Its status is that of the first rank to fail, after which it
wakes any that are stopped. It puts the ranks on pretended hosts as MPICH does with
MPIR_CVAR_NUM_CLIQUES.
"""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil


def pass_on(number, frame=None):
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            child.send_signal(number)


size, command, hosts = int(sys.argv[1]), sys.argv[2:], int(os.environ.get("MPIR_CVAR_NUM_CLIQUES", 1))
with socket.socket() as reserved:  # rank 0 can listen on the port, and no other job is given it
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    reserved.bind(("127.0.0.1", 0))
    common = {
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(reserved.getsockname()[1]),
        "MPI4PY_LIBMPI": "no-such-library",
    }
    own = [
        {"RANK": str(rank), "LOCAL_RANK": str(rank // hosts), "COLLECTIVES_HOST_NAME": f"host{rank % hosts}"}
        for rank in range(size)
    ]
    ranks = [subprocess.Popen(command, env=os.environ | common | each) for each in own]
    signal.signal(signal.SIGINT, pass_on)
    signal.signal(signal.SIGTERM, pass_on)
    status = 0
    for _ in ranks:
        if code := os.waitstatus_to_exitcode(os.wait()[1]):
            status = status or code
            pass_on(signal.SIGCONT)
sys.exit(128 - status if status < 0 else status)
