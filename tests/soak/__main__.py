"""Real processes mix all of kvlog's features at once, and a ledger checks its promises."""

import argparse
import collections
import contextlib
import math
import shutil
import sys
import tempfile
from pathlib import Path

from tests.soak.actors import ACTORS
from tests.soak.supervisor import run_round
from tests.support.nats_cluster import NatsCluster

_ROUND_SECONDS = 20


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="in rounds of 20 at most")
    parser.add_argument("--seed", type=int, default=0, help="that of the first round")
    parser.add_argument("--nats", type=int, metavar="NODES", help="run on so many NATS servers")
    parser.add_argument("--without", nargs="+", default=[], choices=ACTORS, help="actors to omit")
    options = parser.parse_args()
    if options.seconds <= 0:
        parser.error("--seconds must be above 0")
    actors = {name: actor for name, actor in ACTORS.items() if name not in options.without}

    rounds = math.ceil(options.seconds / _ROUND_SECONDS)
    totals, faults = collections.Counter(), {}
    for seed in range(options.seed, options.seed + rounds):
        folder = Path(tempfile.mkdtemp(prefix="kvlog-soak-"))
        with contextlib.ExitStack() as stack:
            location = str(folder / "data")
            if options.nats:
                cluster = stack.enter_context(NatsCluster(folder / "nats", options.nats))
                location = cluster.url_with(lease=2)
            counts, faults = run_round(folder, location, seed, options.seconds / rounds, actors)
        totals += counts
        if faults:
            for check, found in faults.items():
                print(f"FAILED {check}, {len(found):,} times:", *found[:3], sep="\n  ")
            print(f"The seed was {seed}. The logs, the ledger and stderr are in {folder}.")
            break
        print(f"seed {seed}: {counts['messages confirmed']:,} confirmed, no fault", flush=True)
        shutil.rmtree(folder)
    for what, count in sorted(totals.items()):
        print(f"{count:>11,}  {what}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
