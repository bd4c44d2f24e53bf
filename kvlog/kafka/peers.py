"""Tells whether the other end of a connection on the loopback is this user's, or root's."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator

_NETLINK_SOCK_DIAG, _BY_FAMILY, _IS_REQUEST, _ALL = 4, 20, 1, 0xFFFFFFFF
_LISTENING = 10
_REQUEST = struct.Struct("=IHH8xBBxxI2s2s16s16s4xII")
"""`nlmsghdr` and `inet_diag_req_v2`: see sock_diag(7)."""
_ANSWER = struct.Struct("=4xH10xxB2x48x12xII")
"""The message's type, and the socket's state, user and inode."""

Address = tuple[str, int]


def kernel_tells(listener: socket.socket) -> bool:
    """Linux does, apart from some sandboxes."""
    with contextlib.suppress(OSError, AttributeError):
        address = listener.getsockname()
        return _ask_kernel(listener.family, address, address) is not None
    return False


def is_own_by_kernel(sock: socket.socket) -> bool:
    """A socket that has been closed has no inode, and passes for root's."""
    with contextlib.suppress(OSError):
        if found := _ask_kernel(sock.family, sock.getpeername(), sock.getsockname()):
            state, user, inode = found
            return state != _LISTENING and user in (0, os.geteuid()) and bool(inode or user)
    return False


def is_own_by_search(sock: socket.socket) -> bool:
    """This is slow, and only root can look into root's processes."""
    with contextlib.suppress(OSError):
        return (sock.getpeername()[:2], sock.getsockname()[:2]) in _own_connections()
    return False


def _ask_kernel(family: int, local: Address, remote: Address) -> tuple[int, int, int] | None:
    ports = (address[1].to_bytes(2) for address in (local, remote))
    hosts = (socket.inet_pton(family, address[0]) for address in (local, remote))
    header = _REQUEST.size, _BY_FAMILY, _IS_REQUEST
    request = _REQUEST.pack(*header, family, socket.IPPROTO_TCP, _ALL, *ports, *hosts, _ALL, _ALL)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        kind, state, user, inode = _ANSWER.unpack_from(kernel.recv(8192).ljust(_ANSWER.size))
    return (state, user, inode) if kind == _BY_FAMILY else None


def _own_connections() -> Iterator[tuple[Address, ...]]:
    import psutil  # it is slow to load, and seldom needed

    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            is_own = process.uids().effective in (0, os.geteuid())
            for each in process.net_connections("tcp") if is_own else ():
                ends = (end for end in (each.laddr, each.raddr) if end)
                yield tuple((host.removeprefix("::ffff:"), port) for host, port in ends)
