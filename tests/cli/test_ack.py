import json
import os

import pytest

from tests.cli.verbs import fill, finish, messages_in, stored
from tests.support.logs import numbered


def contents_at(location, acks):
    found = {(m.lane, m.offset): m.content for m in messages_in(location)}
    return [found[ack["lane"], ack["offset"]] for ack in acks]


def test_a_producer_that_waits_for_each_line_loses_none_to_a_kill(spawn, shared_location):
    process = spawn("append", shared_location, "log", "--ack", "--partitions", 3)
    acks = []
    for line in numbered(20):
        process.stdin.write(line + b"\n")
        acks.append(json.loads(process.stdout.readline()))
    process.kill()
    process.wait()
    assert contents_at(shared_location, acks) == numbered(20)


def test_every_line_gets_its_answer_in_order(cli, folder, file_of):
    sent = [b'{"id": %d, "pad": "%b"}' % (n, b"x" * 500) for n in range(5000)]
    file = file_of(b"\n" + b"\n\n".join(sent))
    acks = cli(
        "append", folder, "log", file, "--ack", "--key-field", "id", "--partitions", 4
    ).records
    assert acks[::2] == [{"lane": None, "offset": None}] * 5000
    assert contents_at(folder, acks[1::2]) == sent


@pytest.mark.parametrize("end", [b"", b"\noops"], ids=["full", "bad line"])
def test_after_an_error_just_the_stored_lines_are_acknowledged(cli, folder, file_of, end):
    fill(folder, [], max_bytes=None if end else 256 * 1024)
    file = file_of(b"\n".join(b'{"content": "%0100d"}' % n for n in range(5000)) + end)
    acks = cli("append", folder, "log", file, "--json", "--ack", status=1).records
    assert contents_at(folder, acks) == stored(folder) != []


def test_it_stops_when_nobody_reads_the_acknowledgements(spawn, folder):
    gone, output = os.pipe()
    os.close(gone)
    process = spawn("append", folder, "log", "--ack", stdout=output)
    os.close(output)
    said = finish(process, 141, input=b"a\n").complaint
    assert said == "the output was closed before line 2 of standard input; 1 message stored"
