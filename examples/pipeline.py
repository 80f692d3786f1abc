"""Train a two-layer network as a pipeline of two stages, on batches whose shape varies from step to step.

mpirun -n 2 python examples/pipeline.py

The first rank has the data and the first layer; the last has the second layer. A message carries its
own shape and dtype, so the second stage is never told what to expect. One process plays both stages,
and gets the same bits.
"""

import argparse

import numpy as np
from numpy.typing import NDArray

import collectives as cc

Array = NDArray[np.float64]

FEATURES, HIDDEN, RATE = 8, 32, 0.05
MICRO_BATCHES = 4  # in flight at once, so that both stages have work
ACTIVATIONS, TARGETS, GRADIENTS = range(3)  # tags


class FirstStage:
    def __init__(self, comm: cc.Communicator) -> None:
        self.comm, self.peer = comm, comm.size - 1
        self.rng = np.random.default_rng(0)
        self.truth = self.rng.normal(size=FEATURES) / FEATURES**0.5
        self.weights = self.rng.normal(size=(FEATURES, HIDDEN)) / FEATURES**0.5
        self.in_flight: list[tuple[Array, Array]] = []

    def forward(self) -> None:
        for _ in range(MICRO_BATCHES):
            sequences, length = self.rng.integers(1, 9), self.rng.integers(1, 33)
            inputs = self.rng.normal(size=(sequences, length, FEATURES))
            hidden = np.tanh(inputs @ self.weights)
            cc.send(self.comm, hidden, self.peer, ACTIVATIONS)
            cc.send(self.comm, np.sin(inputs @ self.truth), self.peer, TARGETS)
            self.in_flight.append((inputs, hidden))

    def backward(self) -> None:
        for inputs, hidden in self.in_flight:
            gradient = cc.recv(self.comm, self.peer, GRADIENTS) * (1 - hidden**2)
            self.weights -= RATE * np.einsum("slf,slh->fh", inputs, gradient)
        self.in_flight.clear()


class SecondStage:
    def __init__(self, comm: cc.Communicator) -> None:
        self.comm = comm
        self.weights = np.zeros(HIDDEN)

    def step(self) -> float:
        losses = []
        for _ in range(MICRO_BATCHES):
            hidden = cc.recv(self.comm, 0, ACTIVATIONS)
            error = hidden @ self.weights - cc.recv(self.comm, 0, TARGETS)
            cc.send(self.comm, error[..., None] * self.weights / error.size, 0, GRADIENTS)
            self.weights -= RATE * np.einsum("slh,sl->h", hidden, error) / error.size
            losses.append(np.mean(error**2))
        return float(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network as a two-stage pipeline.")
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    with cc.init() as comm:
        if comm.size > 2:
            parser.error(f"there are two stages, so use one or two ranks, not {comm.size}")
        first = FirstStage(comm) if comm.rank == 0 else None
        second = SecondStage(comm) if comm.rank == comm.size - 1 else None
        for step in range(steps):
            if first:
                first.forward()
            if second:
                loss = second.step()
                if step % 10 == 0 or step == steps - 1:
                    print(f"step {step}: loss {loss!r}")
            if first:
                first.backward()


if __name__ == "__main__":
    main()
