#!/bin/sh
# Unpack Debian's nats-server into .tools/, for the tests, the benchmark and the demo.
#   get-nats-server.sh           .tools/nats-server: Debian 13's, the oldest that kvlog supports
#   get-nats-server.sh newest    .tools/nats-server-newest: that of Debian's next release
set -eu

tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
case ${1:-oldest} in
oldest) suite=trixie program=$tools/nats-server ;;
newest) suite=forky program=$tools/nats-server-newest ;;
*)
    echo "usage: get-nats-server.sh [oldest | newest]" >&2
    exit 2
    ;;
esac

if "$program" --version 2>/dev/null; then
    exit 0
fi

advice="Install nats-server 2.10.27 or newer yourself; put it on the PATH or in NATS_SERVER."
. "$(dirname "$0")/debian.sh"
use_suite $suite
unpack_packages "$work/unpacked" nats-server
binary=$(find "$work/unpacked" -type f -name nats-server -perm -u+x | head -n 1)
"$binary" --version || fail "the package's program does not run on this machine"
mkdir -p "$tools"
mv "$binary" "$program"
