"""The checks of `out=`."""

from collections.abc import Callable, Sequence

from collectives._arrays import wrap
from collectives._arrays.tensor import Tensor
from collectives.comm._api.base import Communicator, UsageError
from collectives.comm._api.group import WorkQueue, format_tensor

from .rows import Shape
from .runner import raise_on_all_ranks

#: What a rank tells the others about a tensor: the name of its dtype, and its shape.
Form = tuple[str, Shape]


def writable_out(out: object) -> Tensor:
    tensor = wrap(out, "out")
    tensor.check_writable("out")
    return tensor


def checked_out(out: object, like: Tensor, shape: Sequence[int | str]) -> Tensor:
    """`out`, if it has that shape and the dtype of `like`. A length of "*" is not known yet."""
    tensor = wrap(out, "out")
    fits = shape == tensor.shape or (
        len(shape) == len(tensor.shape)
        and all(wanted in (length, "*") for wanted, length in zip(shape, tensor.shape, strict=True))
    )
    if tensor.dtype is not like.dtype or not fits:
        raise UsageError(f"out is {tensor}, but the result is {format_tensor(like.dtype, shape)}")
    if tensor.unit and like.unit and tensor.unit != like.unit:
        raise UsageError(f"out is in {tensor.unit}, but the result is in {like.unit}")
    tensor.check_writable("out")
    return tensor


def target_for(out: object, like: Tensor, shape: Shape) -> Tensor:
    return like.new(shape) if out is None else checked_out(out, like, shape)


def refuse_for_number(out: object) -> None:
    if out is not None:
        raise UsageError(
            "out= needs x to be a tensor or a container, because a number is not changed in place"
        )


def form_of(tensor: Tensor | None) -> Form | None:
    return (tensor.dtype.name, tensor.shape) if tensor else None


def check_all_outs(
    comm: Communicator,
    queue: WorkQueue,
    outs: Sequence[Form | None],
    result_on: Callable[[int], Form],
    giver: str = "the ranks",
) -> None:
    """For results whose forms only the piggybacks tell. Every rank sees every `out`, so all of them stop."""
    problems = {}
    for rank, out in enumerate(outs):
        if out and out != (result := result_on(rank)):
            problems[rank] = f"out is {format_tensor(*out)}, but the result is {format_tensor(*result)}"
            if out[0] == result[0] and out[1] and out[1][1:] == result[1][1:]:
                problems[rank] = f"out has {out[1][0]} rows, but {giver} gave {result[1][0]}"
    raise_on_all_ranks(comm, queue, problems, "passed invalid arguments")
