"""The arguments that the commands share, and opening what they name."""

import base64
import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from kvlog import ConfigError, Log, LogManager, LogNotFoundError
from kvlog.log import handle_of
from kvlog.validation import check_key
from kvlog_readers.validation import check_duration, check_time
from kvlog_store import units
from kvlog_store.locations import check_location, logs_in, use_instead
from kvlog_store.records import StoredOptions

_NEIGHBOURS_TRIED = 500


_Value = TypeVar("_Value")


def as_parser(parse: Callable[[str], _Value]) -> Callable[[str], _Value]:
    """For an option's `parser`. typer would drop the reason that a `ValueError` gives."""

    def parser(typed: str) -> _Value:
        try:
            return parse(typed)
        except ConfigError as error:
            raise typer.BadParameter(str(error)) from None

    return parser


def _interval(typed: str | float) -> float:
    """A bare number is in seconds."""
    with contextlib.suppress(ValueError):
        typed = float(typed)
    return check_duration(typed, "the interval", least=0.001)


parse_count = as_parser(units.parse_count)
parse_time = as_parser(check_time)
parse_interval = as_parser(_interval)


def location_argument(metavar: str, help: str) -> Any:
    """It is checked before the arguments after it, which a log's own folder seems to replace."""
    return typer.Argument(metavar=metavar, help=help, callback=check_location)


Location = Annotated[str, location_argument("LOCATION", "A folder, or a nats:// URL.")]
LogName = Annotated[str, typer.Argument(metavar="LOG", help="The log's name.")]
AnyLog = Annotated[str | None, typer.Argument(metavar="LOG", help="One log; by default, all.")]
MarkerName = Annotated[str, typer.Argument(metavar="MARKER", help="The marker's name.")]
KeyBase64 = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="A binary key, as 'read --json' prints it in key_base64."),
]


def check_new_name(log: str) -> None:
    if log.startswith("nats://"):
        raise ConfigError("the location comes first, and then the log's name")


def chosen_key(text: str | None, encoded: str | None) -> bytes | None:
    if encoded is None:
        return None if text is None else check_key(os.fsencode(text))
    if text is not None:
        raise typer.BadParameter("give the key as text or as --key-base64, not both")
    try:
        return check_key(base64.b64decode(encoded, validate=True))
    except ValueError:
        problem = f"{encoded[:80]!r} is not base64"
        raise typer.BadParameter(problem, param_hint="--key-base64") from None


def existing(location: str) -> str:
    """`location`, unless it is a folder that is not there."""
    if "://" in location or os.path.exists(location):
        return location
    if advice := advice_for_joined(location):
        raise LogNotFoundError(f"there is no folder {location!r}{advice}")
    parent = next(folder for folder in Path(os.path.abspath(location)).parents if folder.is_dir())
    if found := ", ".join(map(repr, _locations_in(parent))):
        raise LogNotFoundError(f"there is no folder {location!r}; there are logs in {found}")
    raise LogNotFoundError(f"there is no folder {location!r}, and no logs in {parent}")


def advice_for_joined(location: str) -> str:
    """Empty, unless this is a location and a log's name joined by a slash."""
    parent, name = os.path.split(location.rstrip("/"))
    if "://" in location or os.path.exists(location) or name not in logs_in(parent or "."):
        return ""
    return use_instead(parent or ".", [name])


@contextlib.contextmanager
def existing_log(
    location: str, name: str, *, read_only: bool = False, partitions: Iterable[int] | None = None
) -> Iterator[Log[bytes]]:
    with LogManager(existing(location), read_only=read_only, read_partitions=partitions) as manager:
        yield manager.open_log(name, create=False)


def stored_options(log: Log[bytes]) -> StoredOptions:
    """Unlike `status`, this needs no lane or marker to be intact."""
    return handle_of(log).use().store.options()


def chosen_logs(manager: LogManager, name: str | None) -> list[str]:
    return manager.log_names() if name is None else [name]


def _locations_in(parent: Path) -> list[str]:
    found = []
    with contextlib.suppress(OSError):
        for folder in [parent, *itertools.islice(parent.iterdir(), _NEIGHBOURS_TRIED)]:
            if logs_in(str(folder)):
                found.append(str(folder))
    return sorted(found)
