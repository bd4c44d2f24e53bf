#!/bin/sh
# Build the programs of tests/kafka/clients into .tools/kafka-clients, on Debian's Go and its Kafka
# libraries of three releases, and put Burrow and the two clients for Node.js beside them.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
sources=$root/tests/kafka/clients
out=$root/.tools/kafka-clients
. "$root/scripts/debian.sh"

# unpack SUITE FOLDER PACKAGE...: with the libraries for Go and Java that they need.
unpack() {
    suite=$1 folder=$2
    shift 2
    [ -d "$out/$folder" ] && return
    use_suite "$suite"
    names=$(private_apt --simulate --no-install-recommends install "$@" |
        awk '$1 == "Inst" && $2 ~ /^golang-|^lib.*-java$|^burrow$/ { print $2 }')
    # shellcheck disable=SC2086
    unpack_packages "$work/$folder" $names
    mv "$work/$folder" "$out/$folder"
}

# build FOLDER NAME FILE...
build() {
    folder=$1 name=$2
    shift 2
    (cd "$sources" && GO111MODULE=off CGO_ENABLED=0 GOFLAGS=-tags=noasm GOCACHE="$out/cache" \
        GOPATH="$out/$folder/usr/share/gocode" "$out"/go/usr/lib/go-1.*/bin/go build -o "$out/$name" "$@")
}

mkdir -p "$out"
unpack forky go golang-go
unpack bookworm old golang-github-shopify-sarama-dev
unpack trixie new golang-github-ibm-sarama-dev
unpack forky segment golang-github-segmentio-kafka-go-dev golang-github-klauspost-compress-dev
unpack bookworm burrow burrow libzookeeper-java

sed s,IBM/sarama,Shopify/sarama, "$sources/sarama.go" >"$work/sarama.go"
build old sarama-old "$work/sarama.go"
build new sarama sarama.go
build segment kafka-go kafka_go.go

cp "$sources"/*.mjs "$out"
[ -d "$out/node_modules" ] ||
    npm install --silent --no-save --prefix "$out" kafkajs@2.2.4 @platformatic/kafka@1.35.0
