#!/bin/sh
# Install kvlog from a wheel and from this repository's HEAD, and use each outside the checkout.
set -eu

project=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv venv
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$project"
for source in dist/kvlog-*.whl "git+file://$project"; do
    venv/bin/pip install --quiet "$source"
    echo hello | venv/bin/kvlog append data greetings
    [ "$(venv/bin/python -m kvlog read data greetings)" = hello ]
    for package in kvlog kvlog_readers kvlog_store; do
        [ -f venv/lib/python*/site-packages/$package/py.typed ]
    done
    venv/bin/pip uninstall --quiet --yes kvlog
    rm -r data
    echo "works when installed from $source"
done
