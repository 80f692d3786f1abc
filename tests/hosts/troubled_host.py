"""On one virtual host: runs `collectives run`, and brings trouble on the host when a rank asks for it.

    python troubled_host.py ARGUMENTS...

A rank asks by printing an event with a `trouble`. The status of the launcher is printed as an event too.
"""

import json
import subprocess
import sys
import time

import psutil
from support import elastic


def ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def freeze(seconds):
    processes = psutil.Process().children(recursive=True)
    for process in processes:
        process.suspend()
    time.sleep(seconds)
    for process in processes:
        process.resume()


def unplug(seconds):
    ip("link set nic down")
    time.sleep(seconds)
    ip("link set nic up")


def cut_link_to_host_0(seconds):
    ip("route add blackhole 192.0.2.1")
    time.sleep(seconds)
    ip("route delete blackhole 192.0.2.1")


launcher = subprocess.Popen([sys.executable, *sys.argv[1:]], stdout=subprocess.PIPE, text=True)
for line in launcher.stdout:
    event = json.loads(line)
    if "trouble" in event:
        globals()[event["trouble"]](event["seconds"])
    else:
        elastic.say(**event | {"host": elastic.RANK})
elastic.say("status", status=launcher.wait())
