"""Programs that use a log of four lanes, and halt at a chosen file operation."""

from kvlog import LogManager
from tests.support.logs import contents

LANES = 4

VERBS = f"""
        from kvlog_store.folder.log import FolderLog
        from kvlog_store.fs import disk

        def open_log(**options):
            return LogManager(sys.argv[1]).open_log("log", partitions={LANES}, **options)

        def commit(name):
            futures = [log.add(b"%s%d" % (name, n), partition=n) for n in range({LANES})]
            for future in futures:
                future.result()

        def before(operation, action):
            real = getattr(disk, operation)

            def watched(fd, *rest):
                action(os.path.basename(os.readlink(f"/proc/self/fd/{{fd}}")), *rest)
                return real(fd, *rest)

            setattr(disk, operation, watched)

        def pause(*_):
            print("paused", flush=True)
            input()

        def leave():
            sys.stdout.flush()
            os._exit(0)
"""

# Then the clock starts no sync and no checkpoint.
NO_UPKEEP = """
        FolderLog.tidy = lambda self: None
"""

OPEN = VERBS + NO_UPKEEP + "        log = open_log(send_delay=60)\n"


def commits(*names):
    return sorted(b"%s%d" % (name.encode(), lane) for name in names for lane in range(LANES))


def stored(folder, **options):
    with LogManager(folder, **options) as manager:
        return sorted(contents(manager.open_log("log").read()))


def say(process, line=""):
    print(line, file=process.stdin, flush=True)


def hear(process):
    return process.stdout.readline().strip()
