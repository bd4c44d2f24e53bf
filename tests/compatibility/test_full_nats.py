"""A full NATS server that this kvlog trims beside its first release."""

from tests.compatibility.conftest import finish, next_line
from tests.nats.verbs import Operator
from tests.support.nats_cluster import NatsCluster


def test_the_first_release_takes_a_trim_without_room_for_retention(
    old, new, nats_program, tmp_path
):
    follower = """
        log = LogManager(sys.argv[1]).open_log("log", timeslice=0.001)
        marker = ReadMarker.from_identifier_or_start("m")
        log.drain(marker, print)
        log.configure(ttl=3600)
        for _ in range(8):
            log.add(bytes(100_000)).result()
        print("added")
        sys.stdin.read()
        log.add(b"new").result()
        log.drain(marker, lambda message: print(message.content))
        print(log.status().markers["m"].missed)
    """
    trimmer = """
        import datetime, freezegun
        with freezegun.freeze_time(datetime.timedelta(days=2)), LogManager(sys.argv[1]) as manager:
            manager.open_log("log").trim()
    """
    with NatsCluster(tmp_path, 1, jetstream="max_file_store: 1MB") as server:
        process, operator = old.start(follower, server.url), Operator(server.url)
        assert next_line(process) == "added"
        operator.api("CREATE.other", name="other", subjects=["other"])
        operator.request("other", bytes(400_000))
        new.run(trimmer, server.url)
        assert "kvlog_start" in operator.api(f"INFO.{operator.lane_stream}")["config"]["metadata"]
        assert finish(process) == ["b'new'", "8"]
