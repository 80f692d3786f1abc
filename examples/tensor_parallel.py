"""Train an MLP whose hidden units are divided among the ranks, and check it against the whole MLP.

    mpirun -n 4 python examples/tensor_parallel.py

A rank holds some rows of the batch, and some hidden units: their columns of the first matrix and their
rows of the second. It gathers the batch, computes what its units add to every output, and a
reduce-scatter sums those parts and returns each row to its owner. Autograd does the reverse.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn

import collectives as cc


class SplitMLP(nn.Module):
    """This rank's part of Linear, GELU, Linear."""

    def __init__(self, comm: cc.Communicator, up: nn.Linear, down: nn.Linear) -> None:
        super().__init__()
        self.comm = comm
        mine = cc.shard(comm, up.out_features)
        self.units = slice(mine.start, mine.stop)
        self.up_weight = nn.Parameter(up.weight[self.units].detach().clone())
        self.up_bias = nn.Parameter(up.bias[self.units].detach().clone())
        self.down_weight = nn.Parameter(down.weight[:, self.units].detach().clone())
        self.down_bias = nn.Parameter(down.bias.detach().clone())  # every rank has a copy

    def forward(self, rows: Tensor) -> Tensor:
        batch, counts = cc.all_gather(self.comm, rows, return_counts=True, differentiable=True)
        hidden = nn.functional.gelu(batch @ self.up_weight.T + self.up_bias)
        parts = hidden @ self.down_weight.T
        outputs: Tensor = cc.reduce_scatter(self.comm, parts, counts=counts, differentiable=True)
        return outputs + self.down_bias


def train(model: nn.Module, x: Tensor, y: Tensor, rows: int, steps: int, share: Callable[[], None]) -> float:
    """Returns this rank's part of the last loss, which is a mean over `rows` rows."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (model(x) - y).square().sum() / rows
        loss.backward()
        share()
        optimizer.step()
    return float(loss.item())


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a tensor-parallel MLP, and check it.")
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--hidden", type=int, default=250)
    parser.add_argument("--rows", type=int, default=62)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    if min(vars(args).values()) < 1:
        parser.error("every option must be at least 1")

    comm = cc.init()
    torch.manual_seed(0)
    x = torch.randn(args.rows, args.width).to(comm.device)
    y = x.flip(1).sin()
    up, down = nn.Linear(args.width, args.hidden), nn.Linear(args.hidden, args.width)
    whole = nn.Sequential(up, nn.GELU(), down).to(comm.device)
    split, mine = SplitMLP(comm, up, down), cc.shard(comm, args.rows)

    def sum_shared_gradient() -> None:
        cc.all_reduce(comm, split.down_bias.grad)

    loss = cc.all_reduce(comm, train(split, x[mine], y[mine], args.rows, args.steps, sum_shared_gradient))
    whole_loss = train(whole, x, y, args.rows, args.steps, lambda: None)

    expected = [up.weight[split.units], up.bias[split.units], down.weight[:, split.units], down.bias]
    gaps = [(got - want).abs().flatten() for got, want in zip(split.parameters(), expected, strict=True)]
    gap = cc.all_reduce(comm, torch.cat(gaps).max().item(), "max")
    if comm.rank == 0:
        print(f"loss on {comm.size} rank(s): {loss:.6f}; in one piece: {whole_loss:.6f}")
        print(f"largest difference in a weight: {gap:.1e}")
    if not gap < 1e-4:
        raise SystemExit("the split MLP differs from the whole one")


if __name__ == "__main__":
    main()
