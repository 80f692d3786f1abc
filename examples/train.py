"""Train a small network on scikit-learn's handwritten digits, on any number of ranks.

python examples/train.py
mpirun -n 4 python examples/train.py
"""

import argparse

import torch
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from torch import nn

import collectives as cc

TEST_IMAGES = 360


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small network on handwritten digits.")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=64, help="images per step, over all ranks")
    parser.add_argument("--save", metavar="FILE", help="where to write the trained weights")
    args = parser.parse_args()

    comm = cc.init()
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    images = torch.tensor(pixels / 16, dtype=torch.float32)[order].to(comm.device)
    labels = torch.tensor(digits)[order].to(comm.device)
    test_images, train_images = images[:TEST_IMAGES], images[TEST_IMAGES:]
    test_labels, train_labels = labels[:TEST_IMAGES], labels[TEST_IMAGES:]

    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 10)).to(comm.device)
    loss_fn = nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    cc.broadcast_state(comm, model, optimizer)
    sync = cc.GradientSync(comm, model)
    if comm.rank == 0:
        print(f"training on {comm.size} rank(s): back end {comm.backend}, device {comm.device}", flush=True)

    for epoch in range(args.epochs):
        total_loss = 0.0
        for rows in cc.batches(comm, len(train_images), args.batch_size, seed=epoch):
            optimizer.zero_grad()
            with sync(weight=len(rows)):  # a rank's part of the batch may be short, or empty
                if len(rows):
                    loss = loss_fn(model(train_images[rows]), train_labels[rows])
                    loss.backward()
                    total_loss += loss.item() * len(rows)
            optimizer.step()
        total_loss = cc.all_reduce(comm, total_loss)
        if comm.rank == 0:
            print(f"epoch {epoch + 1:2}/{args.epochs}  loss {total_loss / len(train_images):.4f}", flush=True)

    mine = cc.shard(comm, TEST_IMAGES)
    with torch.no_grad():
        correct = cc.all_reduce(comm, int((model(test_images[mine]).argmax(1) == test_labels[mine]).sum()))
    if comm.rank == 0:
        if args.save:
            torch.save(model.state_dict(), args.save)
        print(f"test accuracy: {correct / TEST_IMAGES:.2%}")


if __name__ == "__main__":
    main()
