# Fetches packages of any Debian release into the folder $work, which goes when the script ends.
# It needs no root, and changes neither the machine's packages nor its package lists.

fail() {
    echo "$(basename "$0"): $1" >&2
    [ -z "${advice:-}" ] || echo "$advice" >&2
    exit 1
}

private_apt() {
    apt-get -qq \
        -o Dir::Etc::SourceList="$work/sources.list" -o Dir::Etc::SourceParts="$work/none" \
        -o Dir::State::Lists="$work/lists" -o Dir::State::status="$work/status" \
        -o Dir::Cache="$work" -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)" "$@"
}

use_suite() {
    command -v apt-get >/dev/null && command -v dpkg >/dev/null ||
        fail "this script works on Debian only, and this machine has no apt-get"
    # The machine's own main Debian mirror, as apt resolves it from either style of sources file.
    codename=$(. /etc/os-release && [ "${ID:-}" = debian ] && echo "${VERSION_CODENAME:-}") ||
        fail "this script works on Debian only"
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
        "Release: $codename" "Component: main" "Identifier: Packages" | head -n 1)
    [ -n "$mirror" ] || fail "apt's sources name no mirror for $codename"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $1 main" \
        >"$work/sources.list"
    private_apt update --error-on=any || fail "could not read the package list of Debian $1"
}

# unpack_packages FOLDER PACKAGE...
unpack_packages() {
    into=$1
    shift
    (cd "$work" && private_apt download "$@") || fail "could not download $*"
    for package in "$work"/*.deb; do
        dpkg -x "$package" "$into"
        rm "$package"
    done
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$work/lists/partial" "$work/none"
: >"$work/status"
