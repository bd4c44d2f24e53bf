#!/bin/sh
# Build kvlog's first release from this repository's history into .tools/first-release, once.
# The compatibility tests run it beside the present code, with the same dependencies.
set -eu

commit=0230fe3e4f012df0e5f79a04538baeaa273ad93c
project=$(cd "$(dirname "$0")/.." && pwd)
target=$project/.tools/first-release

[ -d "$target" ] && exit 0
if ! git -C "$project" cat-file -e "$commit^{commit}" 2>/dev/null; then
    echo "get-first-release: this checkout lacks commit $commit; use a full git clone" >&2
    exit 1
fi

mkdir -p "$project/.tools"
work=$(mktemp -d "$project/.tools/building.XXXXXX")
trap 'rm -rf "$work"' EXIT
git -C "$project" archive --prefix=source/ --output="$work/source.tar" "$commit"
tar -xf "$work/source.tar" -C "$work"
"$project/.venv/bin/python" -m pip install --quiet --no-deps --target "$work/built" "$work/source"
chmod a+rx "$work/built"
mv "$work/built" "$target"
