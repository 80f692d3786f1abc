"""Refuses the one tracer that would lose our calls. `collectives._dynamo` keeps torch.compile out."""

from torch.fx.experimental.proxy_tensor import get_proxy_mode

from collectives.comm._errors import UsageError


def refuse_make_fx(call: str) -> None:
    """It records only what passes through torch's dispatcher, which a group written in Python does not."""
    if get_proxy_mode() is not None:
        raise UsageError(
            f"{call}: make_fx would leave this call out of its graph. Use torch.compile, torch.export or "
            "torch.distributed._functional_collectives"
        )
