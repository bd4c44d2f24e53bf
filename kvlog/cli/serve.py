"""`kvlog serve` and `kvlog passwd`."""

import contextlib
import getpass
import resource
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from kvlog import ConfigError
from kvlog.cli import stopping
from kvlog.cli.arguments import as_parser, location_argument, parse_count
from kvlog.cli.terminal import complain, say
from kvlog_store.units import parse_duration, parse_size

_ENOUGH_DESCRIPTORS = 65_536
_LONGEST_PASSWORD = 1024


def _option(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


def serve(
    location: Annotated[
        str, location_argument("LOCATION", "A folder, memory://, or a nats:// URL.")
    ],
    host: Annotated[
        str, _option("ADDRESS", "Where to listen; 0.0.0.0 is everywhere.")
    ] = "127.0.0.1",
    port: Annotated[str, _option("N", "The port to listen on; 0 picks a free one.")] = "9092",
    advertise: Annotated[
        str | None, _option("HOST[:PORT]", "The address that clients use, if it is another.")
    ] = None,
    partitions: Annotated[str, _option("N", "The partitions of a new topic, by default.")] = "1",
    no_auto_create: Annotated[
        bool, typer.Option("--no-auto-create", help="Do not create a topic on first use.")
    ] = False,
    tls_cert: Annotated[
        str | None, _option("FILE", "Speak TLS, with this PEM certificate.")
    ] = None,
    tls_key: Annotated[str | None, _option("FILE", "Its private key, if that is apart.")] = None,
    users: Annotated[
        str | None, _option("FILE", "Require sign-in as one of these; see 'kvlog passwd'.")
    ] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Let other users and machines in without sign-in.")
    ] = False,
    max_request_bytes: Annotated[str, _option("SIZE", "The largest request.")] = "16MiB",
    max_connections: Annotated[str, _option("N", "The most connections at once.")] = "1000",
    max_topics: Annotated[str, _option("N", "Create no topic past this many.")] = "1000",
    max_groups: Annotated[str, _option("N", "The most consumer groups.")] = "1000",
    idle_timeout: Annotated[
        str, _option("DURATION", "Close a connection idle this long.")
    ] = "10min",
) -> None:
    """Serve the logs to Kafka clients, until it is stopped."""
    with _needing_extra():
        from kvlog.kafka import Broker

    _raise_descriptor_limit()
    with (
        contextlib.suppress(stopping.Stopped),  # how a service is meant to end
        Broker(
            location,
            parse_count(port),
            host=host,
            advertise=advertise,
            partitions=parse_count(partitions),
            auto_create=not no_auto_create,
            tls_cert=tls_cert,
            tls_key=tls_key,
            users=users,
            insecure=insecure,
            max_request_bytes=as_parser(parse_size)(max_request_bytes),
            max_connections=parse_count(max_connections),
            max_topics=parse_count(max_topics),
            max_groups=parse_count(max_groups),
            idle_timeout=as_parser(parse_duration)(idle_timeout),
        ) as broker,
    ):
        if users and not tls_cert:
            complain("warning: without --tls-cert, records cross the network unencrypted")
        protocol = f"{'SASL_' if users else ''}{'SSL' if tls_cert else 'PLAINTEXT'}"
        say(f"Serving Kafka clients at {broker.bootstrap_servers} ({protocol}).")
        broker.wait()


def passwd(
    file: Annotated[str, typer.Argument(metavar="FILE", help="The users file; it is created.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="The user's name.")],
) -> None:
    """Add a user of 'kvlog serve', or change a password.

    It asks for the password, or reads one line of standard input. The file gets only salted hashes.
    """
    with _needing_extra():
        from kvlog.kafka.users import set_password

    is_new = set_password(file, name, _read_password())
    say(f"{'Added' if is_new else 'Changed the password of'} {name!r} in {file}.")


def _read_password() -> str:
    try:
        if sys.stdin.isatty():
            if (password := getpass.getpass()) != getpass.getpass("Once more: "):
                raise ConfigError("the two passwords differ")
        else:
            line = sys.stdin.buffer.readline(8 * _LONGEST_PASSWORD)
            password = line.decode("utf-8-sig").rstrip("\r\n")
    except EOFError:
        raise ConfigError("no password was given") from None
    except UnicodeDecodeError:
        raise ConfigError("the password is not in UTF-8") from None
    if len(password) > _LONGEST_PASSWORD:
        raise ConfigError(f"a password has at most {_LONGEST_PASSWORD} characters")
    return password


@contextlib.contextmanager
def _needing_extra() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ConfigError(str(error)) from None


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = (
        _ENOUGH_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_DESCRIPTORS)
    )
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
