"""Addresses: reading them, choosing this host's, and listening and connecting there."""

import os
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import Any, NamedTuple

from collectives.comm._base.errors import LaunchError, UsageError

from . import reactor
from .reactor import Task

INTERFACE = "COLLECTIVES_INTERFACE"
LOOPBACK = "127.0.0.1"

_LEAST_ROUND_TRIP = struct.Struct("148xI")  # tcpi_min_rtt, in Linux's tcp_info
_NEARBY_MICROSECONDS = 1000
_TIME_WAIT = "06"  # in /proc/net/tcp. Such a socket has no owner


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, name: str = "address") -> "Address":
        host, _, port = (
            text.strip().removeprefix("tcp://").rpartition(":") if isinstance(text, str) else ("", "", "")
        )
        host = host.strip().removeprefix("[").removesuffix("]")
        if not (host and port.strip().isdecimal() and 0 < int(port) < 1 << 16):
            raise UsageError(f'{name} must be "host:port", with a port from 1 to 65535, not {text!r}')
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def resolve(host: str) -> list[str]:
    """Its IP addresses, those of version 4 first. It raises an OSError if there are none."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise socket.gaierror(socket.EAI_NONAME, "that is no host name") from error
    return sorted(dict.fromkeys(ip_of(each[4]) for each in found), key=lambda ip: ":" in ip)


def ip_of(socket_address: Any) -> str:
    """A link-local address keeps the name of its interface."""
    return socket.getnameinfo(socket_address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)[0]


def is_loopback(ip: str) -> bool:
    """The wildcard counts, since a connection to it stays on this host too."""
    return ip_address(ip).is_loopback or ip_address(ip).is_unspecified


def names_only_loopback(host: str) -> bool:
    """A host's own name may resolve to loopback there, and yet be how the other hosts reach it."""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host.rstrip(".").lower().removesuffix(".localdomain").endswith(("localhost", "ip6-loopback"))


def wildcard_like(ip: str) -> str:
    return "::" if ":" in ip else "0.0.0.0"


def _family_and_address(ip: str, port: int) -> tuple[socket.AddressFamily, Any]:
    family, *_, address = socket.getaddrinfo(ip, port, type=socket.SOCK_STREAM, flags=socket.AI_NUMERICHOST)[
        0
    ]
    return family, address


def own_ip_towards(ip: str) -> str:
    """That of the interface which reaches `ip`. Nothing is sent."""
    family, address = _family_and_address(ip, 9)
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        sock.connect(address)
        return ip_of(sock.getsockname())


def is_from_another_host(sock: socket.socket) -> bool:
    ip = ip_of(sock.getpeername())
    return not is_loopback(ip) and own_ip_towards(ip) != ip


def chosen_ip(like: str) -> str | None:
    """That of the interface which the user has chosen. The IP version of `like` is preferred."""
    if not (choice := os.environ.get(INTERFACE, "").strip()):
        return None
    import psutil

    interfaces = {
        name: [each.address for each in found if each.family in (socket.AF_INET, socket.AF_INET6)]
        for name, found in psutil.net_if_addrs().items()
    }
    ips = interfaces.get(choice) or [ip for found in interfaces.values() for ip in found if ip == choice]
    if not ips:
        known = ", ".join(f"{name} ({found[0]})" for name, found in interfaces.items() if found)
        raise LaunchError(f"init: {INTERFACE} is {choice!r}, but the interfaces of this host are {known}")
    return min(ips, key=lambda ip: ("%" in ip, (":" in ip) != (":" in like)))


def listen(ip: str, port: int = 0) -> socket.socket:
    family, address = _family_and_address(ip, port)
    listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener


def connect(address: Address, seconds: float) -> Task[socket.socket]:
    """`address.host` is an IP address."""
    family, socket_address = _family_and_address(*address)
    sock = socket.socket(family)
    try:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)  # its port may be a later meeting point
        yield from reactor.connect(sock, socket_address, seconds)
        if sock.getsockname() == sock.getpeername():  # TCP lets a socket call itself if nobody listens
            raise ConnectionRefusedError("Connection refused")
    except BaseException:
        sock.close()
        raise
    return sock


def connect_to_any(ips: Sequence[str], port: int, seconds_each: float) -> Task[socket.socket]:
    """If none takes the call, it raises the first one's error."""
    errors = []
    for ip in ips:
        try:
            return (yield from connect(Address(ip, port), seconds_each))
        except OSError as error:
            errors.append(error)
    raise errors[0]


def avoid_pacing(sock: socket.socket) -> None:
    """BBR spaces packets out, which suits long paths. Within a cluster it holds every burst back."""
    with suppress(OSError, struct.error):
        (microseconds,) = _LEAST_ROUND_TRIP.unpack(
            sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LEAST_ROUND_TRIP.size)
        )
        control = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16)
        if control.startswith(b"bbr") and microseconds < _NEARBY_MICROSECONDS:
            sock.setsockopt(
                socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno"
            )  # any user may choose this one


def cause_of(error: OSError) -> str:
    return os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)


def is_same_user(sock: socket.socket) -> bool:
    """Whether this user owns the other end of a connection on loopback."""
    ends = [_as_listed(sock.family, *address[:2]) for address in (sock.getpeername(), sock.getsockname())]
    with open("/proc/net/tcp6" if sock.family == socket.AF_INET6 else "/proc/net/tcp") as table:
        for _, own, peer, state, _, _, _, user, *_ in map(str.split, table):  # reading all of it takes long
            if [own, peer] == ends and state != _TIME_WAIT:
                return int(user) == os.geteuid()
    return False


def _as_listed(family: socket.AddressFamily, ip: str, port: int) -> str:
    """An end of a connection, as /proc/net/tcp writes it."""
    words = memoryview(socket.inet_pton(family, ip)).cast("I")
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
