#!/bin/sh
# Install kvlog from a wheel and from this repository's HEAD, with a C compiler and without, and use
# each outside the checkout.
set -eu

project=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export KVLOG_BUILD_CACHE="${KVLOG_BUILD_CACHE:-$project/.tools/compiled}"
unset KVLOG_COMPILE # the build has to choose by itself

check() { # what to install, and how `kvlog --version` must then describe it
    venv/bin/pip install --quiet "$1"
    said=$(venv/bin/kvlog --version 2>&1 >/dev/null)
    case $said in
    "kvlog: $2"*) ;;
    *) echo "check-install: $1 should be $2, but says '$said'" >&2 && exit 1 ;;
    esac
    echo hello | venv/bin/kvlog append data greetings
    [ "$(venv/bin/python -m kvlog read data greetings)" = hello ]
    for package in kvlog kvlog_readers kvlog_store; do
        [ -f venv/lib/python*/site-packages/$package/py.typed ]
    done
    venv/bin/pip uninstall --quiet --yes kvlog
    rm -r data
    echo "works, $2, when installed from $1"
}

"${PYTHON:-python3}" -m venv venv
KVLOG_COMPILE=1 venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$project"
CC=no-such-compiler venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$project"
check dist/kvlog-*-cp3*-cp3*.whl compiled
check dist/kvlog-*-py3-none-any.whl 'not compiled'
check "git+file://$project" compiled
