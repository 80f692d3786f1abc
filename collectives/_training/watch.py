"""Watches gradients arrive, to notice what would keep a block from giving one process's result.

torch counts the in-place changes of a tensor in its `_version`, and adding a gradient to `.grad` is one.
It does not count changes through `.data`, or GradScaler's unscaling. Those show only in the values.
"""

from collections import Counter, deque
from collections.abc import Sequence
from operator import attrgetter

from torch import Tensor

from collectives._dynamo import shield
from collectives.comm._api.base import UsageError

from .model import Model
from .tensors import SAMPLE, checksum

_version_of = attrgetter("_version")
_BLOCKS_WITH_CHECKSUMS = 8  # more than one, since a GradScaler's first gradients are often infinite


class _Divided:
    """Follows one gradient that a block with count= has divided. Holding it would defeat zero_grad."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self._marks = self._read_marks(0)

    def _read_marks(self, additions: int) -> tuple[int, int, int | None]:
        gradient = self.parameter.grad
        return (
            self.parameter._version,
            id(gradient),
            None if gradient is None else gradient._version - additions,
        )

    def is_untouched(self) -> bool:
        """Whether it has been neither cleared nor used for a step."""
        return self._read_marks(0) == self._marks

    def follow_addition(self) -> bool:
        """Whether it was untouched until backward added to it just now."""
        untouched, self._marks = self._read_marks(1) == self._marks, self._read_marks(0)
        return untouched


class Watch:
    """`arrivals` lists the parameters that got a gradient since `begin`, in order."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # One more arrival than parameters proves a repeat.
        self.arrivals: deque[Tensor] = deque(maxlen=len(model.parameters) + 1)
        self._versioned = [parameter for parameter in model.parameters if not parameter.is_inference()]
        self._versions: list[int] = []
        self._blocks = 0
        self._last: tuple[Tensor, object] | None = None  # a parameter, and its gradient's marks on arrival
        self._divided: _Divided | None = None

    @shield
    def hook(self, parameter: Tensor) -> None:
        self.arrivals.append(parameter)
        gradient = parameter.grad
        self._last = None if gradient is None else (parameter, self._marks_of(gradient))
        if (divided := self._divided) and divided.parameter is parameter and not divided.follow_addition():
            self._divided = None

    def _marks_of(self, gradient: Tensor) -> object:
        early = 0 < self._blocks <= _BLOCKS_WITH_CHECKSUMS
        return id(gradient), gradient._version, early and checksum(gradient, SAMPLE)

    def begin(self) -> None:
        self._blocks += 1
        self.arrivals.clear()
        self._last = None
        self._versions = list(map(_version_of, self._versioned))
        divided = self._divided
        if divided and divided.is_untouched() and not divided.parameter.grad.any():  # type: ignore[union-attr]
            self._divided = None  # `.grad.data.zero_()` goes uncounted

    def check_once_each(self) -> None:
        if len(set(map(id, self.arrivals))) < len(self.arrivals):
            [(index, _)] = Counter(self._model.indices(self.arrivals)).most_common(1)
            raise UsageError(
                f"parameter {self._model.names[index]} got a second gradient inside one block. To "
                "accumulate, run all but the last backward() before the block. To checkpoint activations, "
                "pass use_reentrant=False"
            )

    def suspects(self, held: Sequence[int]) -> set[int]:
        """The parameters that the block may have changed. `held` says which still have a gradient.

        A fused optimizer's changes go uncounted, so a gradient that has been cleared is a sign too.
        """
        model, versions = self._model, list(map(_version_of, self._versioned))
        if versions == self._versions and 0 not in held:
            return set()
        pairs = zip(self._versioned, self._versions, versions, strict=True)
        changed = set(model.indices(parameter for parameter, before, now in pairs if before != now))
        cleared = {index for index in model.indices(self.arrivals) if not held[index]}
        if stepped := changed & cleared:
            raise UsageError(
                f"parameter {model.names[min(stepped)]} was updated, and its gradient cleared, before the "
                "ranks had averaged it. Step the optimizer after the block, not inside it or in a hook"
            )
        return changed | cleared

    def edited_gradient(self) -> str | None:
        """A warning if the last gradient to arrive has changed since. Clipping changes all of them."""
        if self._last:
            parameter, marks = self._last
            if parameter.grad is not None and self._marks_of(parameter.grad) != marks:
                [index] = self._model.indices([parameter])
                return (
                    f"the gradient of {self._model.names[index]} was changed inside the block, where it is "
                    "only this rank's part. Clip or unscale gradients after the block"
                )
        return None

    def divided_again(self) -> str | None:
        """For a block with count=: a warning if the gradients of the last such block are still there."""
        divided = self._divided
        if divided and (divided.is_untouched() or id(divided.parameter) in map(id, self.arrivals)):
            return (
                "the gradients of the last sync(count=) block were still there, and have been divided again. "
                "To accumulate, put only the last backward() inside a block, with the count of all "
                "micro-batches. To start a new step, call zero_grad()"
            )
        return None

    def after_block(self, counted: bool) -> None:
        last = self.arrivals[-1] if counted and self.arrivals else None
        self._divided = None if last is None or last.grad is None else _Divided(last)
