"""Reads a `nats://` URL and the files that it names.

No error here quotes the URL's hosts or user: in a mistyped URL, any part may be the password.
"""

import re
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import attrs
import nkeys  # type: ignore[import-untyped]
from nats.aio.client import RawCredentials

from kvlog_store.errors import ConfigError
from kvlog_store.units import seconds_in

DEFAULT_PREFIX = "kvlog"
# An election takes 4 to 9 s, and a split vote takes a second one.
DEFAULT_LEASE_SECONDS = 20.0

_TLS_SWITCHES = ("tls", "tls_handshake_first")
_TLS_FILES = ("tls_ca", "tls_cert", "tls_key")
_OPTIONS = ("creds", "lease", "prefix", "replicas", "sync", *_TLS_SWITCHES, *_TLS_FILES)
_SERVER = re.compile(r"(?:nats://)?(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+)(?::([0-9]{1,5}))?", re.I)
_CREDENTIALS = re.compile(
    rb"BEGIN NATS USER JWT-+\s+([\w.=-]+)\s.*BEGIN USER NKEY SEED-+\s+(SU[A-Z2-7]{56})\s", re.S
)


@attrs.frozen(kw_only=True)
class Address:
    servers: tuple[str, ...]
    """Each as `host:port`."""
    user: str | None = attrs.field(default=None, repr=False)
    """The token, if there is no password."""
    password: str | None = attrs.field(default=None, repr=False)
    creds: str | None = None
    tls: ssl.SSLContext | None = None
    tls_handshake_first: bool = False
    prefix: str = DEFAULT_PREFIX
    replicas: int | None = None
    lease: float = DEFAULT_LEASE_SECONDS
    sync_always: bool = False
    """The operator's statement that the servers have `sync_interval: always`."""

    @property
    def location(self) -> str:
        query = "" if self.prefix == DEFAULT_PREFIX else f"?prefix={self.prefix}"
        return f"nats://{','.join(self.servers)}{query}"

    def sign_in(self) -> dict[str, Any]:
        """Arguments for nats-py's `connect`. The file is read each time, so it can be renewed."""
        if self.creds is not None:
            return {"user_credentials": _read_credentials(self.creds)}
        if self.password is not None:
            return {"user": self.user, "password": self.password}
        return {"token": self.user}


def parse_address(url: str) -> Address:
    secret, _, rest = url[len("nats://") :].rpartition("@")
    if re.search(r"[/?@]", secret):
        raise ConfigError(
            "a nats:// URL takes one user or token, before the first server; "
            "write '/', '?' and '@' in it as %2F, %3F and %40, and '@' in an option as %40"
        )
    user, colon, password = secret.partition(":")
    hosts, _, query = rest.partition("?")
    servers = tuple(_server(host.strip()) for host in hosts.removesuffix("/").split(","))
    options = _options(query)
    if "creds" in options and secret:
        raise ConfigError("a nats:// URL takes a user, a token or creds=, but only one of them")
    prefix = options.get("prefix", DEFAULT_PREFIX)
    if not re.fullmatch(r"[A-Za-z0-9-]{1,40}", prefix):
        raise ConfigError(f"prefix must be 1 to 40 letters, digits or hyphens, not {prefix!r}")
    if options.get("sync", "always") != "always":
        raise ConfigError("sync can only be 'always'; leave it out otherwise")
    address = Address(
        servers=servers,
        user=unquote(user) if secret else None,
        password=unquote(password) if colon else None,
        creds=str(Path(options["creds"]).absolute()) if "creds" in options else None,
        tls=_tls(options),
        tls_handshake_first="tls_handshake_first" in options,
        prefix=prefix,
        replicas=_replicas(options.get("replicas")),
        lease=_lease(options.get("lease")),
        sync_always="sync" in options,
    )
    address.sign_in()
    return address


def _server(text: str) -> str:
    match = _SERVER.fullmatch(text)
    port = int(match[2] or 4222) if match else 0
    if match is None or not 0 < port < 65536:
        raise ConfigError(
            "a nats:// URL names its servers as HOST or HOST:PORT, with commas between them, "
            "as in nats://a:4222,b:4222,c:4222"
        )
    return f"{match[1]}:{port}"


def _options(query: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for pair in filter(None, query.split("&")):
        name, equals, value = pair.partition("=")
        if name not in _OPTIONS:
            shown = f" {name!r}" if equals else ""
            raise ConfigError(
                f"unknown option{shown} in a nats:// URL; the options are {', '.join(_OPTIONS)}"
            )
        if name in options or not value:
            raise ConfigError(f"the option {name} of a nats:// URL takes one value")
        options[name] = unquote(value)
    return options


def _replicas(text: str | None) -> int | None:
    if text not in (None, "1", "2", "3", "4", "5"):
        raise ConfigError(f"replicas must be from 1 to 5, not {text!r}")
    return None if text is None else int(text)


def _lease(text: str | None) -> float:
    if text is None:
        return DEFAULT_LEASE_SECONDS
    seconds = float(text) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text) else seconds_in(text.lower())
    if seconds is None or not 1 <= seconds <= 3600:
        raise ConfigError(f"lease must be from 1 to 3600 seconds, not {text!r}")
    return seconds


def _tls(options: dict[str, str]) -> ssl.SSLContext | None:
    files = {name: path for name, path in options.items() if name in _TLS_FILES}
    for switch in _TLS_SWITCHES:
        if options.get(switch, "true") != "true":
            raise ConfigError(f"{switch} can only be 'true'; leave it out otherwise")
    if not any(name.startswith("tls") for name in options):
        return None
    if "tls_key" in files and "tls_cert" not in files:
        raise ConfigError("tls_key needs tls_cert")
    try:
        context = ssl.create_default_context(cafile=files.get("tls_ca"))
        if "tls_cert" in files:
            # Without a password, OpenSSL would ask for an encrypted key's at the terminal.
            context.load_cert_chain(files["tls_cert"], files.get("tls_key"), password="")
    except (OSError, ValueError) as error:
        named = ", ".join(f"{name}={path!r}" for name, path in files.items())
        raise ConfigError(f"cannot load {named} as unencrypted PEM: {error}") from error
    return context


def _read_credentials(path: str) -> RawCredentials:
    """nats-py never returns from a file without a JWT, so it gets a checked copy."""
    try:
        match = _CREDENTIALS.search(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the credentials file: {error}") from error
    if match is None:
        raise ConfigError(f"{path!r} is not a NATS credentials file with a user's JWT and seed")
    try:
        nkeys.from_seed(match[2])
    except nkeys.NkeysError:
        raise ConfigError(f"the seed in {path!r} is not valid") from None
    jwt, seed = match[1].decode(), match[2].decode()
    return RawCredentials(f"BEGIN NATS USER JWT\n{jwt}\nBEGIN USER NKEY SEED\n{seed}\n")
