#!/bin/sh
# Unpack Debian's nats-server into .tools/, for the tests, the benchmark and the demo.
#   get-nats-server.sh           .tools/nats-server: Debian 13's, the oldest that kvlog supports
#   get-nats-server.sh newest    .tools/nats-server-newest: that of Debian's next release
# It needs no root, and changes neither the machine's packages nor its package lists.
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

fail() {
    echo "get-nats-server: $1" >&2
    echo "Install nats-server 2.10.27 or newer yourself; put it on the PATH or in NATS_SERVER." >&2
    exit 1
}

if "$program" --version 2>/dev/null; then
    exit 0
fi
command -v apt-get >/dev/null && command -v dpkg >/dev/null ||
    fail "this script works on Debian only, and this machine has no apt-get"

# The machine's own main Debian mirror, as apt resolves it from either style of sources file.
codename=$(. /etc/os-release && [ "${ID:-}" = debian ] && echo "${VERSION_CODENAME:-}") ||
    fail "this script works on Debian only"
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $codename" "Component: main" "Identifier: Packages" | head -n 1)
[ -n "$mirror" ] || fail "apt's sources name no mirror for $codename"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/none"
: >"$work/status"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite main" \
    >"$work/sources.list"

private_apt() {
    apt-get -qq \
        -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/none" \
        -o Dir::State::Lists="$work/lists" -o Dir::State::status="$work/status" \
        -o Dir::Cache="$work" -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)" "$@"
}

cd "$work"
private_apt update --error-on=any || fail "could not read the package list of Debian $suite"
private_apt download nats-server || fail "could not download the package"
dpkg -x nats-server_*.deb unpacked
binary=$(find unpacked -type f -name nats-server -perm -u+x | head -n 1)
"$binary" --version || fail "the package's program does not run on this machine"
mkdir -p "$tools"
mv "$binary" "$program"
