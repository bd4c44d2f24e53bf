"""What only NATS does beside the first release."""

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


def test_the_first_release_lists_again_once_a_newer_log_is_deleted(old, new, nats_location):
    use = """
        manager = LogManager(sys.argv[1])
        manager.open_log("older").add(b"a").result()
        try:
            print(manager.log_names())
        except ConfigError:
            print("refused")
    """
    assert old.run(use, nats_location) == ["['older']"]
    new.run('LogManager(sys.argv[1]).open_log("newer")', nats_location)
    assert old.run(use, nats_location) == ["refused"]
    new.run('LogManager(sys.argv[1]).delete_log("newer")', nats_location)
    assert old.run(use, nats_location) == ["['older']"]
