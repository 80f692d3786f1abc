"""Fine-tune a causal language model on a text file. The result is the same on any number of ranks.

    pip install transformers
    mpirun -n 2 python examples/finetune.py book.txt --checkpoint book.pt

Paragraphs differ in length, so gradients and losses are weighted by tokens. Run the same command again,
on any number of ranks, to resume from the checkpoint.
"""

import argparse
import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import collectives as cc

PADDING = -100  # cross_entropy ignores this label
#: What a resumed run must have in common with the one that wrote the checkpoint.
RECIPE = ("model", "batch_size", "length", "learning_rate", "validation", "seed")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description="Fine-tune a causal language model on a text file.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("text", type=Path, help="UTF-8, with blank lines between paragraphs")
    add("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face Hub, or a folder")
    add("--steps", type=positive, default=100, help="stop after this step")
    add("--batch-size", type=positive, default=16, help="passages per step, over all ranks")
    add("--micro-batch-size", type=positive, default=4, help="passages per forward pass")
    add("--length", type=positive, default=128, help="most tokens to predict in one passage")
    add("--learning-rate", type=float, default=5e-5, help="of AdamW")
    add("--validation", type=float, default=0.1, help="the fraction of passages, from the end, to hold out")
    add("--workers", type=int, default=1, help="DataLoader processes per rank")
    add("--dropout", action="store_true", help="results then depend on the ranks, and on resuming")
    add("--seed", type=positive, default=1, help="of the order of passages")
    add("--checkpoint", type=Path, help="a file to save to, and to resume from if it exists")
    add("--save-every", type=positive, default=50, help="steps between validations and checkpoints")
    add("--output", type=Path, help="a folder for the finished model")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"there is no file {args.text}")
    if not 0 < args.validation < 1:
        parser.error("--validation must lie between 0 and 1")
    if args.checkpoint and not args.checkpoint.parent.is_dir():
        parser.error(f"there is no folder {args.checkpoint.parent} for the checkpoint")
    return args


def cut_passages(text: str, tokenizer: Any, length: int) -> list[list[int]]:
    """Long paragraphs are cut with one token of overlap, so that each token is predicted once."""
    paragraphs = [part.strip() for part in re.split(r"\n\s*\n", text) if part.strip()]
    encoded = tokenizer(paragraphs, verbose=False)["input_ids"] if paragraphs else []
    return [ids[at : at + length + 1] for ids in encoded for at in range(0, len(ids) - 1, length)]


def pad(passages: Sequence[list[int]]) -> Tensor:
    """A rank's part of a batch, which may have no rows."""
    width = max(map(len, passages), default=0)
    rows = [ids + [PADDING] * (width - len(ids)) for ids in passages]
    return torch.tensor(rows, dtype=torch.int64).reshape(len(rows), width)


def load(passages: Any, batches: Any, workers: int) -> DataLoader[Any]:
    return DataLoader(passages, batch_sampler=batches, collate_fn=pad, num_workers=workers)


def count_targets(batch: Tensor) -> int:
    return int((batch[:, 1:] != PADDING).sum())


def summed_loss(model: Any, batch: Tensor) -> Any:
    batch = batch[:, : int((batch != PADDING).sum(1).max())].to(model.device)
    inputs = batch[:, :-1]
    logits = model(inputs.clamp(min=0), attention_mask=inputs != PADDING, use_cache=False).logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum")


def accumulate(sync: cc.GradientSync, model: Any, batch: Tensor, micro_batch_size: int) -> float:
    """Give the model the gradient of the loss per token over all ranks. Returns this rank's summed loss."""

    def backward(part: Tensor) -> float:
        loss = summed_loss(model, part)
        loss.backward()
        return float(loss.item())

    *early, last = batch.split(micro_batch_size)  # type: ignore[no-untyped-call]
    total: float = sum(map(backward, early))
    with sync(count=count_targets(batch)):
        return total + (backward(last) if len(last) else 0.0)


def validate(comm: cc.Communicator, model: Any, passages: list[list[int]], args: argparse.Namespace) -> float:
    """The loss per token, with each token counted once."""
    was_training, loss, tokens = model.training, 0.0, 0
    model.eval()
    mine = cc.shard(comm, len(passages))
    parts = [mine[at : at + args.micro_batch_size] for at in range(0, len(mine), args.micro_batch_size)]
    with torch.no_grad():
        for batch in load(passages, parts, args.workers):
            loss, tokens = loss + summed_loss(model, batch).item(), tokens + count_targets(batch)
    model.train(was_training)
    loss, tokens = cc.all_reduce(comm, (loss, tokens))
    return float(loss / tokens)


def save(path: Path, recipe: dict[str, Any], step: int, model: Any, optimizer: Any) -> None:
    """A run that is killed here leaves the previous checkpoint whole."""
    unfinished = path.with_name(path.name + ".part")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state | {"recipe": recipe, "step": step}, unfinished)
    unfinished.replace(path)


def resume(
    comm: cc.Communicator, path: Path | None, recipe: dict[str, Any], model: Any, optimizer: Any
) -> int:
    """The number of steps already taken. Only rank 0 needs to see the file."""
    step, changed = 0, []
    if comm.rank == 0 and path and path.exists():
        saved = torch.load(path, map_location="cpu")
        changed = [name.replace("_", "-") for name in recipe if saved["recipe"][name] != recipe[name]]
        if not changed:
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            step = saved["step"]
    step, changed = cc.broadcast_object(comm, (step, changed))
    if changed:
        stop(comm, f"{path} comes from a run with another {', '.join(changed)}. Name a new checkpoint")
    cc.broadcast_state(comm, model, optimizer)
    return int(step)


def stop(comm: cc.Communicator, reason: str) -> None:
    raise SystemExit(reason if comm.rank == 0 else 1)


def main() -> None:
    args = parse_arguments()
    comm = cc.init()
    from transformers import AutoModelForCausalLM, AutoTokenizer, logging

    def report(line: str) -> None:
        if comm.rank == 0:
            print(line, flush=True)

    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.to(comm.device).train(args.dropout)
    if args.length > (longest := getattr(model.config, "max_position_embeddings", args.length)):
        stop(comm, f"--length is {args.length}, but {args.model} takes at most {longest} tokens")
    text = args.text.read_text(encoding="utf-8")
    passages = cut_passages(text, tokenizer, args.length)
    held_out = math.ceil(len(passages) * args.validation)
    if held_out == len(passages):
        stop(comm, f"{args.text} has {len(passages)} passage(s), too few to train and validate on")
    training, validation = passages[:-held_out], passages[-held_out:]

    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
    recipe = {name: getattr(args, name) for name in RECIPE} | {"text": hashlib.sha256(text.encode()).digest()}
    step = resume(comm, args.checkpoint, recipe, model, optimizer)
    sync = cc.GradientSync(comm, model)
    torch.manual_seed(hash((args.seed, step, comm.rank)))  # each rank draws its own dropout
    report(f"{len(training)} passages to train on and {held_out} to validate on, on {comm.size} rank(s)")
    report(f"step {step}: validation loss {validate(comm, model, validation, args):.6f}")

    while step < args.steps:
        epoch, done = divmod(step, math.ceil(len(training) / args.batch_size))
        batches = cc.batches(comm, len(training), args.batch_size, seed=(args.seed << 32) + epoch)
        for batch in load(training, batches[done : done + args.steps - step], args.workers):
            optimizer.zero_grad()
            loss = accumulate(sync, model, batch, args.micro_batch_size)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            step += 1
            loss, tokens = cc.all_reduce(comm, (loss, count_targets(batch)))
            report(f"step {step}: training loss {loss / tokens:.6f} on {tokens} tokens")
            if step % args.save_every == 0 or step == args.steps:
                if args.checkpoint and comm.rank == 0:
                    save(args.checkpoint, recipe, step, model, optimizer)
                report(f"step {step}: validation loss {validate(comm, model, validation, args):.6f}")
    if args.output and comm.rank == 0:
        model.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
