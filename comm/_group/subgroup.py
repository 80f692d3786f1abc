"""How the members of a subgroup meet. Unlike a split, it needs no other rank of the parent."""

import marshal

from collectives.comm._base.buffer import host_scratch
from collectives.comm._base.dtypes import UINT8
from collectives.comm._base.errors import MismatchError, name_ranks
from collectives.comm._runtime.messages import Messages

_TAG = (1 << 31) - 1  # beyond those of users and of GPU messages


def meet(messages: Messages, members: list[int]) -> None:
    """Making a transport cannot be interrupted, so first learn that all members are here and agree."""
    endpoint = messages.endpoint
    endpoint.check("new_group")
    me, nothing = endpoint.transport.rank, host_scratch(0, UINT8)
    peers = [rank for rank in members if rank != me]
    for peer in peers:
        messages.send(marshal.dumps(members), nothing, peer, _TAG)
    lists = {me: members}
    for peer in peers:
        if all(peer in listed for listed in lists.values()):  # a disputed member may never come
            try:
                lists[peer] = marshal.loads(
                    messages.recv(peer, _TAG, lambda _: nothing, endpoint.timeout).header
                )
            except Exception as error:
                error.add_note(f"This was in new_group({members}), which every member must call.")
                raise
    if others := sorted(peer for peer, listed in lists.items() if listed != members):
        raise MismatchError(
            f"new_group: rank {me} asked for the ranks {members}, but {name_ranks(others[:1])} asked "
            f"for {lists[others[0]]}. Members must make their groups in the same order"
        )
