"""The server's addresses and its certificate."""

import contextlib
import ipaddress
import os
import re
import socket
import ssl
from typing import NoReturn

from kvlog_store.errors import ConfigError

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]{1,253}))(?::([0-9]{1,5}))?")
_BACKLOG = 1024

Path = str | os.PathLike[str]


def listen(host: str, port: int, *, only_loopback: bool) -> list[socket.socket]:
    """On each address of `host`, and on one port. With `port` 0 that is a free one."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(f"{host!r} is neither an address nor a known host name") from None
    addresses = {str(address[0]): family for family, *_, address in found}
    if only_loopback and not all(ipaddress.ip_address(each).is_loopback for each in addresses):
        raise ConfigError(
            f"other machines could reach {host}, so give a users file (--users), "
            "or let anyone in (--insecure)"
        )
    listeners = []
    with contextlib.ExitStack() as opened:
        for address, family in addresses.items():
            try:
                listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
            except OSError as error:
                where = format_address(address, port)
                raise ConfigError(
                    f"cannot listen on {where}: {os.strerror(error.errno or 0)}"
                ) from None
            listeners.append(opened.enter_context(listener))
            listener.setblocking(False)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
            port = listener.getsockname()[1]
        opened.pop_all()
    return listeners


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def parse_address(text: str) -> tuple[str, int | None]:
    match = _ADDRESS.fullmatch(text)
    if not match or is_wildcard(match[1] or match[2]) or not 0 < int(match[3] or 1) < 2**16:
        raise ConfigError(f"advertise is the HOST or HOST:PORT that clients use, not {text[:80]!r}")
    return match[1] or match[2], int(match[3]) if match[3] else None


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """Without `key`, the certificate's file must hold that too."""
    if certificate is None:
        if key is not None:
            raise ConfigError("a TLS key needs its certificate (--tls-cert)")
        return None

    def refuse_password() -> NoReturn:
        raise ConfigError("the TLS key is encrypted; give one without a passphrase")

    files = " and ".join(os.fspath(path) for path in (certificate, key) if path is not None)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.num_tickets = 0  # a client that closes with one unread would reset the connection
    try:
        context.load_cert_chain(certificate, key, refuse_password)
    except ssl.SSLError:
        raise ConfigError(f"there is no PEM certificate with its private key in {files}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {files}: {error.strerror}") from None
    return context
