import traceback

import pytest

from kvlog_store.errors import ConfigError
from kvlog_store.nats.address import parse_address

SECRET = "hunter2"


def test_a_full_url():
    address = parse_address(
        f"nats://me:{SECRET}%2F%40@a,b:1,nats://[::1]:2/?prefix=shop&replicas=5&lease=7500ms&tls=true"
    )
    assert address.servers == ("a:4222", "b:1", "[::1]:2")
    assert address.sign_in() == {"user": "me", "password": f"{SECRET}/@"}
    assert (address.replicas, address.lease, address.tls.check_hostname) == (5, 7.5, True)
    assert address.location == "nats://a:4222,b:1,[::1]:2?prefix=shop"
    assert SECRET not in repr(address)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("", "HOST:PORT"),
        ("a,,b", "HOST:PORT"),
        ("a:0", "HOST:PORT"),
        ("a:65536", "HOST:PORT"),
        ("a/orders", "HOST:PORT"),
        (f"me:{SECRET}", "HOST:PORT"),
        (f"me:1?{SECRET}@a", "%3F"),
        (f"me:{SECRET}/@a", "%2F"),
        (f"me:{SECRET}@a,me:{SECRET}@b", "one user or token"),
        (f"{SECRET}@a?creds=file", "only one"),
        (f"a?password={SECRET}", "unknown option 'password'"),
        (f"a?{SECRET}", "unknown option"),
        ("a?lease=1&lease=2", "one value"),
        ("a?lease=", "one value"),
        ("a?lease=nan", "1 to 3600"),
        ("a?lease=0.5", "1 to 3600"),
        ("a?sync=never", "only be 'always'"),
        ("a?replicas=6", "1 to 5"),
        ("a?prefix=a.b", "letters, digits or hyphens"),
        ("a?tls=no", "only be 'true'"),
        ("a?tls_handshake_first=1", "only be 'true'"),
        ("a?tls_key=key.pem", "needs tls_cert"),
        ("a?tls_ca=missing.pem", "missing.pem"),
        ("a?creds=missing.creds", "missing.creds"),
        (f"a?creds={__file__}", "not a NATS credentials file"),
    ],
)
def test_a_bad_url_is_refused_without_its_secret(rest, cause):
    with pytest.raises(ConfigError, match=cause) as raised:
        parse_address(f"nats://{rest}")
    assert SECRET not in "".join(traceback.format_exception(raised.value))
