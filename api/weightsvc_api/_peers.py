"""Finding the Unix user at the other end of a TCP connection on loopback.

Linux describes a socket, with its owner, to whoever names both of its ends: see sock_diag(7). That takes
microseconds, whereas /proc/net/tcp lists every socket of the machine.
"""

import functools
import ipaddress
import socket
import struct
import sys
from pathlib import Path

# A host and a port, as in an ASGI scope. For a Unix socket, it is None or has no port.
Endpoint = tuple[str, int | None] | None

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_LOOPBACK_INTERFACE = 1
_TCP_LISTEN = 10
_ANY = 0xFFFFFFFF

# struct nlmsghdr: the size, the type, the flags, a sequence number and the sender.
_HEADER = struct.Struct("=IHHII")
# struct inet_diag_req_v2: the family, the protocol, the states, the ends, the interface and a cookie.
_QUESTION = struct.Struct("=BBxxI36sIII")
# The socket's own port, the other port, its own address and the other address.
_ENDS = struct.Struct("!HH16s16s")
# Of struct inet_diag_msg: the state, the owner and the inode.
_ANSWER = struct.Struct("=xB62xII")


def user_of_peer(client: Endpoint, server: Endpoint) -> int | None:
    """Return the id of the user who owns the client's socket, or None if the system does not tell."""
    if sys.platform != "linux":
        return None
    if not (client and server and client[1] and server[1] and is_loopback(client[0])):
        return None
    try:
        answer = _describe_socket(client[0], client[1], server[0], server[1])
        if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
            return None
        state, user, inode = _ANSWER.unpack_from(answer, _HEADER.size)
    except (OSError, ValueError):
        return None
    # A socket that its process has closed has no inode, and may be reported as root's. If the socket is
    # gone altogether, Linux describes whichever one listens on its port.
    if inode == 0 or state == _TCP_LISTEN or user == _id_of_unmapped_users():
        return None
    return int(user)


def _describe_socket(host: str, port: int, other_host: str, other_port: int) -> bytes:
    """Return the kernel's answer about the socket that is connected from one end to the other."""
    own, other = _address_in(host), _address_in(other_host)
    family = socket.AF_INET if own.version == 4 else socket.AF_INET6
    ends = _ENDS.pack(port, other_port, own.packed, other.packed)
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, _ANY, ends, _LOOPBACK_INTERFACE, _ANY, _ANY)
    header = _HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        # Once it is connected, no other process can send to this socket.
        kernel.connect((0, 0))
        kernel.send(header + question)
        # The kernel has answered by the time that `send` returns.
        return kernel.recv(4096, socket.MSG_DONTWAIT)


@functools.cache
def _id_of_unmapped_users() -> int | None:
    """Return the one id under which a user namespace shows all users outside it, or None if it maps all."""
    try:
        if Path("/proc/self/uid_map").read_text().split()[-1:] == [str(_ANY)]:
            return None
        return int(Path("/proc/sys/kernel/overflowuid").read_text())
    except OSError:
        return 65534


@functools.lru_cache(256)
def _address_in(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parse an address. One of IPv4 that is written as one of IPv6 is returned as IPv4."""
    address = ipaddress.ip_address(host)
    return getattr(address, "ipv4_mapped", None) or address


def is_loopback(host: str) -> bool:
    try:
        return _address_in(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
