"""Train on handwritten digits while you kill ranks. The result is the same as if you had not.

collectives run -n 4 --restarts 2 examples/elastic.py

Each rank prints its process id. From another terminal, `kill -9` any of them, or `kill` one to have it leave.
`kill` the launcher to have all stop at one step, and save. The last line is the same on any number of ranks.
"""

import argparse
import os
import time
from math import ceil

import torch
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from torch import nn

import collectives as cc

BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description="Train on handwritten digits while you kill ranks.")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--pause", type=float, default=0.05, help="seconds after each step, to give you time")
    parser.add_argument("--checkpoint", metavar="FILE", help="resume from it, and save to it at the end")
    args = parser.parse_args()

    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16), torch.tensor(digits)
    per_epoch = ceil(len(images) / BATCH)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 10)).double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    done = 0
    if args.checkpoint and os.path.exists(args.checkpoint):
        done, model_state, optimizer_state = torch.load(args.checkpoint)
        model.load_state_dict(model_state)
        optimizer.load_state_dict(optimizer_state)

    job = cc.Elastic(model, optimizer, device="cpu")  # last, since the job waits for a newcomer from here on
    cc.SyncBatchNorm.convert(job.comm, model)
    sync = cc.GradientSync(job.comm, model)
    print(f"process {os.getpid()} is rank {job.comm.rank} of {job.comm.size}\n", end="", flush=True)

    for step in job.steps(args.steps, start=done):
        epoch, place = divmod(step.index, per_epoch)
        with step:
            rows = cc.batches(step.comm, len(images), BATCH, seed=epoch)[place]
            optimizer.zero_grad()
            with sync(count=len(rows)):
                loss = nn.functional.cross_entropy(model(images[rows]), labels[rows], reduction="sum")
                loss.backward()  # type: ignore[no-untyped-call]
            totals = cc.all_reduce(step.comm, {"loss": loss.item(), "rows": len(rows)})
        if step.committed:
            optimizer.step()
            done = step.index + 1
            if job.comm.rank == 0 and done % 50 == 0:
                mean = totals["loss"] / totals["rows"]
                print(f"step {done:4}  loss {mean:.6f}  ranks {job.comm.size}", flush=True)
            time.sleep(args.pause)

    if job.comm.rank == 0:
        if args.checkpoint:
            torch.save((done, model.state_dict(), optimizer.state_dict()), args.checkpoint)
        checksum = sum(parameter.sum().item() for parameter in model.parameters())
        print(
            f"{'stopped' if job.preempted else 'finished'} after {done} steps, with checksum {checksum:.8f}"
        )


if __name__ == "__main__":
    main()
