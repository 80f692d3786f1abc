"""A process's place in a job without MPI, and the rules for where it may listen."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from collectives.comm._base.errors import LaunchError

from . import addresses
from .addresses import INTERFACE, LOOPBACK, Address

SECRET = "COLLECTIVES_SECRET"


class Store(Protocol):
    """A launcher's key-value store. Whoever can read it may join the job, unless there is a secret."""

    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes:
        """It does not wait. A key that is not set has an empty value."""


class Seat(NamedTuple):
    rank: int
    size: int
    address: Address  # the meeting point. With a store, only a host that all ranks can reach
    store: Store | None = None
    is_on_one_host: bool = False  # if that is known
    from_launcher: bool = False  # it comes from the environment, and so is the same for every `init`

    @property
    def launchers_place(self) -> tuple[int, int, Address] | None:
        """What tells one launcher's job from another's."""
        return (self.rank, self.size, self.address) if self.from_launcher else None

    @property
    def is_protected(self) -> bool:
        """Whether the ranks have something to prove themselves with. If not, they stay on loopback."""
        return bool(secret() or self.store)

    def describe_confinement(self) -> str:
        """A sentence to add to an error, if a setting keeps this rank off the network."""
        if addresses.names_only_loopback(self.address.host):
            return ""
        if self.is_on_one_host:
            cause = "LOCAL_WORLD_SIZE equals WORLD_SIZE"
        elif (chosen := addresses.chosen_ip(like=LOOPBACK)) and addresses.is_loopback(chosen):
            cause = f"{INTERFACE} is the loopback interface"
        else:
            return ""
        return f" Rank {self.rank} can meet no rank of another host, since {cause}."

    def route_to(self, host: str) -> "Route":
        """It raises an OSError if the name does not resolve."""
        if self.is_on_one_host and not addresses.names_only_loopback(host):
            return Route([LOOPBACK])
        ips = addresses.resolve(host)
        if all(map(addresses.is_loopback, ips)):
            return Route(
                [LOOPBACK if ip == addresses.wildcard_like(ip) else ip for ip in ips],
                needs_all_interfaces=self.is_protected and not addresses.names_only_loopback(host),
            )
        if not self.is_protected:
            raise needs_secret(f"{host} is not a loopback address")
        return Route(ips)

    def listen(self, route: "Route", own_ip: str) -> tuple[socket.socket, Address]:
        """A listener on a free port, and its address for the others. An empty host is the meeting point's."""
        chosen = addresses.chosen_ip(like=own_ip)
        if chosen and not (self.is_protected or addresses.is_loopback(chosen)):
            raise needs_secret(f"{INTERFACE} is not the loopback interface")
        listener = listen_at(Address(chosen or route.to_bind(own_ip), 0))
        return listener, Address(
            chosen or ("" if route.needs_all_interfaces else own_ip), listener.getsockname()[1]
        )


class Route(NamedTuple):
    """How this host reaches the meeting point."""

    ips: list[str]
    #: It is on this host, under a name that other hosts may resolve otherwise. So listen on all interfaces.
    needs_all_interfaces: bool = False

    def to_bind(self, ip: str) -> str:
        return addresses.wildcard_like(ip) if self.needs_all_interfaces else ip


def secret() -> bytes:
    return os.fsencode(os.environ.get(SECRET, "").strip())


def needs_secret(cause: str) -> LaunchError:
    return LaunchError(
        f"init: {cause}, and whoever connects to a rank can run code in it. Set {SECRET} to the same random "
        f"string for all ranks (`openssl rand -hex 32` makes one), or on one host meet at {LOOPBACK}"
    )


def listen_at(address: Address) -> socket.socket:
    with as_launch_error(f"cannot listen at {address}"):
        return addresses.listen(*address)


_REMEDIES = {
    errno.EADDRINUSE: "Another program has the port, or another process is rank 0 too. Choose a free port",
    errno.EADDRNOTAVAIL: "The address must be one of rank 0's host",
}


@contextmanager
def as_launch_error(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = _REMEDIES.get(error.errno or 0, "")
        raise LaunchError(f"init: {what}: {addresses.cause_of(error)}. {remedy}".rstrip(". ")) from None
