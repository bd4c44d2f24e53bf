"""The users file. A line has a name and its SCRAM verifiers, in the form of RFC 5803.

No error quotes the file, in case someone has put a password there.
"""

import base64
import hmac
import os
import re
import secrets
import tempfile
from pathlib import Path
from typing import NamedTuple

from scramp import ScramException, ScramMechanism
from scramp.utils import saslprep

from kvlog_store.errors import ConfigError

MECHANISMS = {name: ScramMechanism(name) for name in ("SCRAM-SHA-256", "SCRAM-SHA-512")}
_ITERATIONS = 8192
_SALT_BYTES = 24
_MOST_FILE_BYTES = 16 * 1024 * 1024
_NAME = re.compile(r"[^\s#][^\s]{0,254}")
_VERIFIER = re.compile(r"(SCRAM-SHA-(?:256|512))\$([0-9]{4,6}):([^$:]+)\$([^$:]+):([^$:]+)")
_HINT = "write each user's line with `kvlog passwd FILE NAME`"


class Verifier(NamedTuple):
    salt: bytes
    stored_key: bytes
    server_key: bytes
    iterations: int


class Users:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._verifiers = {name: found for _, name, found in _entries(path, _read(path))}
        self._secret = secrets.token_bytes()
        if not self._verifiers:
            raise ConfigError(f"{os.fspath(path)} has no users; {_HINT}")

    def verifier(self, name: str, mechanism: str) -> Verifier:
        """For an unknown name, one that no password fits, so that nobody learns who exists."""
        if found := self._verifiers.get(name, {}).get(mechanism):
            return found
        salt = hmac.digest(self._secret, f"{mechanism} {name}".encode(), "sha256")[:_SALT_BYTES]
        key = secrets.token_bytes(MECHANISMS[mechanism].hf().digest_size)
        return Verifier(salt, key, key, _ITERATIONS)

    def has_password(self, name: str, password: str) -> bool:
        """This takes some milliseconds."""
        mechanism = next(iter(self._verifiers.get(name, MECHANISMS)))
        known = self.verifier(name, mechanism)
        try:
            given = MECHANISMS[mechanism].make_auth_info(password, known.iterations, known.salt)
        except ScramException:
            return False
        return hmac.compare_digest(given[1], known.stored_key)


def set_password(path: str, name: str, password: str) -> bool:
    """Add a user's line or replace it, and say whether the user is new. The other lines stay."""
    if not (_NAME.fullmatch(name) and _is_prepared(name)):
        raise ConfigError(
            "a user's name has 1 to 255 printable characters, no space, and no # first"
        )
    if not password:
        raise ConfigError("the password is empty")
    if not _is_prepared(
        password
    ):  # Kafka's clients do not normalise one, as SCRAM says they should
        raise ConfigError("the password has a control character, or one that SCRAM would replace")
    file = Path(os.path.realpath(path))
    lines = _read(path) if file.exists() else []
    places = {known: at for at, known, _ in _entries(path, lines)}
    at = places.get(name, len(lines))
    lines[at : at + 1] = [" ".join([name, *(_verifier_text(m, password) for m in MECHANISMS)])]
    descriptor, temporary = tempfile.mkstemp(dir=file.parent)  # only its owner can read it
    with open(descriptor, "w", encoding="utf-8") as new:
        new.write("\n".join([*lines, ""]))
        if file.exists():
            os.fchmod(descriptor, file.stat().st_mode)
        new.flush()
        os.fsync(descriptor)
    os.replace(temporary, file)
    return name not in places


def _is_prepared(text: str) -> bool:
    try:
        return bool(saslprep(text) == text)
    except ScramException:
        return False


def _verifier_text(mechanism: str, password: str) -> str:
    salt = secrets.token_bytes(_SALT_BYTES)
    made = MECHANISMS[mechanism].make_auth_info(password, _ITERATIONS, salt)
    return "{}${}:{}${}:{}".format(
        mechanism, _ITERATIONS, *(base64.b64encode(part).decode() for part in made[:3])
    )


def _read(path: str | os.PathLike[str]) -> list[str]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MOST_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"cannot read the users file {os.fspath(path)}: {error.strerror}"
        ) from None
    except UnicodeDecodeError:
        raise ConfigError(f"the users file {os.fspath(path)} is not in UTF-8") from None
    if len(text) > _MOST_FILE_BYTES:
        raise ConfigError(f"the users file {os.fspath(path)} is over {_MOST_FILE_BYTES} bytes")
    return text.removesuffix("\n").split("\n") if text else []


def _entries(
    path: str | os.PathLike[str], lines: list[str]
) -> list[tuple[int, str, dict[str, Verifier]]]:
    """Each user's line number from 0, name and verifiers."""
    entries, seen = [], dict[str, int]()
    for at, line in enumerate(lines):
        if not (words := re.sub(r"(?:^|\s)#.*", "", line).split()):
            continue
        where = f"{os.fspath(path)}, line {at + 1}"
        try:
            verifiers = dict(map(_parse_verifier, words[1:]))
        except ValueError:
            verifiers = {}
        if not (verifiers and _is_prepared(words[0])):
            raise ConfigError(f"{where} is not a name with its SCRAM verifiers; {_HINT}")
        if (first := seen.setdefault(words[0], at)) != at:
            raise ConfigError(f"{where} has the same user as line {first + 1}; remove one")
        entries.append((at, words[0], verifiers))
    return entries


def _parse_verifier(text: str) -> tuple[str, Verifier]:
    if (match := _VERIFIER.fullmatch(text)) is None:
        raise ValueError
    salt, stored, server = (base64.b64decode(part, validate=True) for part in match.group(3, 4, 5))
    size = MECHANISMS[match[1]].hf().digest_size
    if int(match[2]) < 4096 or len(salt) < 12 or not len(stored) == len(server) == size:
        raise ValueError
    return match[1], Verifier(salt, stored, server, int(match[2]))
