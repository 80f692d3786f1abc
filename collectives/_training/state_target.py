"""An object that broadcast_state fills, in a process that may have no torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from collectives.comm._api.base import UsageError
from collectives.comm._api.group import Signature

#: A parameter's shape and strides.
Layout = tuple[tuple[int, ...], tuple[int, ...]]


class Target:
    """Anything with `state_dict` and `load_state_dict`."""

    def __init__(self, number: int, source: Any) -> None:
        self.source = source
        # torch's lazy layers change their class in their first forward pass.
        kind = getattr(type(source), "cls_to_become", None) or type(source)
        self.title = f"object {number} ({kind.__name__})"
        self.root_layouts: dict[str, Layout] = {}
        if not all(callable(getattr(source, name, None)) for name in ("state_dict", "load_state_dict")):
            raise UsageError(
                f"{self.title} needs state_dict and load_state_dict methods. For tensors use broadcast, "
                "and for other values broadcast_object"
            )

    def layouts(self) -> dict[str, Layout]:
        """On the root: those of its parameters, which become every rank's `root_layouts`."""
        return {}

    def signature(self) -> Signature:
        """What it cannot take from a state, and must already have."""
        return {}

    def unshaped(self) -> list[str]:
        """The subjects of its signature that will take their shapes from the root."""
        return []

    def homes(self) -> dict[str, Any]:
        """By subject, the flat memory of the tensors that can receive the root's values where they are."""
        return {}

    def mode(self) -> AbstractContextManager[object]:
        """The context in which its new tensors are made and loaded."""
        return nullcontext()

    def state(self) -> Any:
        return self.source.state_dict()

    def load(self, build_state: Callable[[], Any]) -> str | None:
        """Take the root's `state`. Returns how it still differs, if it does."""
        self.source.load_state_dict(build_state())
        return None
