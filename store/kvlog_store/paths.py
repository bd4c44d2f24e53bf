"""Paths as people type them. A mistyped address must not become a folder.

Rules:

- No error quotes what may be an address, since any part of it may be a password.
- Whatever exists can be opened, by its absolute path or as `./NAME`.
"""

import os
import re

from kvlog_store.errors import ConfigError

_PADDING = r"""[\s\ufeff\u200b]"""
_QUOTE = r"""["'`\u2018\u2019\u201c\u201d]"""
_URL = r"[A-Za-z][A-Za-z0-9+.-]*://"
_SCHEMES = r"nats|tls|wss?|memory|file|kafka|redis|amqp|sqlite|postgres(?:ql)?|https?|s3"
_HOST = r"(?:[\w.-]*|\[[0-9a-f:.]+\])"
# The minutes in a name such as backup-2026-03-01T14:30 are no port.
_PORT = r"(?::[0-9]{3,5}|(?<![t_-][0-9]{2}):[0-9]{2})"
_ADDRESS = rf"""(?isx)
    (?:(?:{_SCHEMES})\ ?[:;] | (?:nats|memory)// | nats/.*@ | :memory)  # a scheme, cut short
    | (?!\.{{0,2}}/|~) [^/]* : (?:[/\\] | .*@)  # any other scheme, or a password
    | (?:nats/|//)? (?:[^/@]*@)? {_HOST}{_PORT} (?:[/?,;\s]|$)
    | (?:localhost | [0-9]{{1,3}}(?:\.[0-9]{{1,3}}){{3}} | \[[0-9a-f:.]+\]) $
"""
_JOINED_ADDRESS = rf"(?i)://|(?<![a-z0-9])(?:{_SCHEMES}):(?:/|$)|:[^/:@]*@|@{_HOST}{_PORT}"
_LONGEST_PATH = 4096
_WAY_OUT = "If you do mean that name, see that it exists, and give ./NAME or its absolute path"


def url_in(text: str) -> str | None:
    """The URL that `text` is, without the white space or quotes that a settings file left on it."""
    bare = re.sub(rf"^{_PADDING}+|(?<!{_PADDING}){_PADDING}+$", "", text)
    if inside := re.fullmatch(rf"{_QUOTE}(.*){_QUOTE}", bare):
        bare = inside[1].strip()
    if bare.lower() == ":memory:":
        bare = "memory://"
    if not re.match(_URL, bare):
        return None
    if not re.match(_URL, text) and os.path.exists(text):
        raise ConfigError(
            f"a folder here has the name of this {scheme_of(bare)}:// location; "
            f"write {scheme_of(bare)}:// at the very start for that, or ./NAME for the folder"
        )
    return bare


def scheme_of(url: str) -> str:
    return url.partition(":")[0].lower()


def local_path(text: str, what: str, urls: str) -> str:
    """The path that `text` names, as a path or a file:// URL. `urls` says what else it may be."""
    if url := url_in(text):
        if scheme_of(url) != "file":
            raise ConfigError(f"unknown kind of {what} {scheme_of(url)}://; use {urls}")
        text = _path_in(url)
    if not 0 < len(text) <= _LONGEST_PATH or "\0" in text:
        raise ConfigError(f"a {what} has 1 to {_LONGEST_PATH} characters, and no NUL among them")
    path = os.path.expanduser(text)
    if text.startswith(("/", "./", "../", "~")) and os.path.exists(path):
        return path
    if re.match(_ADDRESS, text) or re.search(_JOINED_ADDRESS, text):
        problem = f"looks like a server's address or a mistyped URL; use {urls}"
    elif re.search(rf"^{_PADDING}|^{_QUOTE}|{_PADDING}$|[\r\n]", text):
        problem = "has white space or quotes around it, or a line break; remove them"
    elif re.match(r"~|\$[{(]?\w", path):
        problem = "starts with a variable or a user's ~ that is not expanded; write it out"
    else:
        return path
    raise ConfigError(f"the {what} {problem}. {_WAY_OUT}")


def _path_in(url: str) -> str:
    from urllib.parse import unquote  # keeps `import kvlog` short

    match = re.fullmatch(r"(?i)file://(?:localhost)?(/[^?#]*)", url)
    if match is None:
        raise ConfigError(
            "a file:// URL has an absolute path on this machine, as in file:///var/data; "
            "write '?' and '#' in it as %3F and %23"
        )
    return unquote(match[1], errors="surrogateescape")
