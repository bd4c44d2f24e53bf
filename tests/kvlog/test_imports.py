"""What must be done at import, because a KeyboardInterrupt in the middle of it does harm.

One inside an import can leave the interpreter's import lock held for ever. One inside msgspec's
analysis of a type is discarded.
"""

from tests.support.processes import run

START = """
    import datetime, logging, threading
    logging.disable()  # what a program's handlers load is the program's affair
    manager = LogManager(sys.argv[1])
    seen = []
"""

OPEN = """
    log = manager.open_log("log", partitions=2, timeslice=0.001, compression="zstd")
    typed = manager.open_log("typed", codec=JsonCodec(), send_delay=0)
"""

WORK = """
    for n in range(50):
        log.add(b"a" * 1000, "key", headers={"n": str(n)}, idempotency_key=str(n)).result()
    log.add(b"b", "other", expected_offset=-1, event_time=datetime.datetime.now()).result()
    try:
        log.add(b"b", "other", expected_offset=-1)
    except ConflictError:
        pass
    log.add_many([b"c"] * 10, "many").result()
    log.delete("other").add_done_callback(id)
    with log.transaction("key") as transaction:
        transaction.add(b"d")
    assert typed.add({"a": 1}).result().value == next(typed.read()).value

    messages = list(log.read())
    assert len(messages) == 63 and log.get("key").content == b"d"
    assert list(log.read(since=messages[25].timestamp)) and list(log.read(last=3))
    assert list(log.read_batches(after=Cursor.parse(str(log.cursor("start")))))
    assert log.drain(ReadMarker.from_identifier_or_start("drain"), repr) == 63
    with log.consumer(ReadMarker.from_identifier_or_start("consumer")) as consumer:
        assert consumer.poll(30)
        consumer.commit()
    for order in ("lane", "key"):
        marker = ReadMarker.from_identifier_or_start(order)
        reader = lambda message: 1 / len(message.content)
        with log.register_reader(marker, reader, order=order, max_attempts=2) as subscription:
            subscription.wait_until_caught_up(30)
        assert log.redrive(order) == 1

    repr(log.status())
    log.reset_marker("drain", messages[25].timestamp)
    log.delete_marker("drain")
    log.configure(ttl=3600)
    log.trim()
    if not sys.argv[1].startswith("nats"):
        log.configure(compact=True)
        log.compact()
        assert log.erase("key")
    manager.close()
    print(*seen)
"""


def test_an_open_log_imports_nothing(location):
    watch = """
    sys.addaudithook(lambda event, args: event == "import" and seen.append(args[0]))
    """
    assert run(START + OPEN + watch + WORK, location).stdout.split() == []


def test_no_call_has_msgspec_analyse_a_type_that_runs_python_code(location, tmp_path):
    watch = """
    def profile(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__") == "typing":
            from_outside = frame.f_back.f_globals["__name__"] not in ("typing", "typing_extensions")
            if from_outside and frame.f_code.co_name in ("__hash__", "__getattr__"):
                seen.append(f"{frame.f_back.f_code.co_filename}:{frame.f_back.f_lineno}")

    sys.setprofile(profile)
    threading.setprofile(profile)
    with DiskQueue(sys.argv[2]) as queue:
        queue.enqueue_many([b"a"])
    """
    assert run(START + watch + OPEN + WORK, location, tmp_path / "queue").stdout.split() == []


def test_a_python_without_zstd_can_use_logs_that_are_not_compressed(folder):
    prelude = "import sys; sys.modules['backports.zstd'] = sys.modules['compression.zstd'] = None\n"
    code = """
        with LogManager(sys.argv[1]) as manager:
            print(manager.open_log("plain").add(b"a" * 1000).result().offset)
            for size in 1000, 10:
                try:
                    manager.open_log("packed", compression="zstd").add(b"a" * size)
                except KvlogError as error:
                    print(error)
    """
    plain, *packed = run(code, folder, prelude=prelude).stdout.splitlines()
    assert plain == "0"
    assert ["zstd" in error for error in packed] == [True, True]
