"""The fault simulator's long run: python -m tests.simulator.torture"""

import argparse
import collections
import concurrent.futures
import itertools
import os
import random
import sys
import tempfile
import traceback

from kvlog_store.clock import steady
from tests.simulator import upkeep
from tests.simulator.engine import EFFORTS, Scenario, Simulator
from tests.simulator.kills import kill_round
from tests.simulator.plans import (
    USERS,
    journal_plans,
    plans_with_jobs,
    plans_with_keys,
    written_plans,
)

_KILLS_A_LOG = 25
_FAULTS_A_RANDOM_PLAN = 100


def simulate(plan, most_faults=None, copy_on_write=False):
    with Simulator("full", copy_on_write=copy_on_write) as simulator:
        simulator.run(Scenario(plan))
    counts = simulator.counts
    # A plan with keys or jobs has many more operations, so fewer power cuts follow each fault.
    effort = "quick" if plan.startswith(("keys:", "jobs:")) else "full"
    with Simulator(effort, copy_on_write=copy_on_write) as simulator:
        scenarios = list(simulator.faults(plan))
        for scenario in random.Random(plan).sample(scenarios, len(scenarios))[:most_faults]:
            simulator.run(scenario)
    return counts + simulator.counts


def cut_in_replay(plan):
    with Simulator("replay") as simulator:
        simulator.run(Scenario(plan))
    return simulator.counts


def kill(seed):
    with tempfile.TemporaryDirectory("-kvlog") as folder:  # a real disk, with real syncs
        try:
            return kill_round(folder, seed, _KILLS_A_LOG)
        except Exception as error:
            error.add_note(f"in the round of SIGKILLs with seed {seed}")
            raise


def total(counts, prefix):
    return sum(count for name, count in counts.items() if name.startswith(prefix))


def jobs(options, counts):
    """Functions with their arguments, until `counts` has reached the goals."""
    if options.plans:
        yield from ((simulate, plan) for plan in options.plans)
        return
    for seed in range(-(-options.kills // _KILLS_A_LOG)):
        yield kill, options.seed + seed
    if not options.only_random:
        yield from ((simulate, plan) for plan in written_plans(["api", "store"]))
        yield from ((simulate, plan, None, True) for plan in written_plans(["store"]))
        yield from ((simulate, plan) for plan in [*journal_plans(), *plans_with_keys()])
        yield from ((simulate, plan) for plan in plans_with_jobs())
        yield from ((simulate, plan, _FAULTS_A_RANDOM_PLAN, True) for plan in journal_plans())
        yield from ((cut_in_replay, plan) for plan in journal_plans())
        yield from ((upkeep.simulate, job) for job in upkeep.JOBS)
        if upkeep.has_older_release():
            yield upkeep.simulate, "rollback:2"
    goal = total(counts, "images") + options.images
    for seed in itertools.count(options.seed):
        if total(counts, "images") >= goal:
            return
        for user in USERS:
            yield simulate, f"{user}:{seed}", _FAULTS_A_RANDOM_PLAN, seed % 4 == 3


def torture(options):
    counts, failures, running = collections.Counter(), 0, set()
    started = reported = steady()
    waiting = jobs(options, counts)
    with concurrent.futures.ProcessPoolExecutor(options.jobs) as pool:
        while True:
            room = 0 if failures else options.jobs - len(running)
            running |= {pool.submit(*job) for job in itertools.islice(waiting, room)}
            if not running:
                break
            done, running = concurrent.futures.wait(running, return_when="FIRST_COMPLETED")
            for future in done:
                if error := future.exception():
                    traceback.print_exception(error)
                    failures += 1
                else:
                    counts += future.result()
            if steady() - reported > 20:
                reported = steady()
                print(f"{total(counts, 'images'):,} images so far", file=sys.stderr)
    totals = {f"{name}, in all": total(counts, name) for name in ("SIGKILLs", "faults", "images")}
    for name, count in sorted([*counts.items(), *totals.items()]):
        print(f"{count:>11,}  {name}")
    print(f"{failures:>11,}  failures, in {steady() - started:.0f} s")
    return 1 if failures else 0


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.simulator.torture", description=__doc__)
    parser.add_argument("--images", type=int, default=30_000, help="at least, from random plans")
    parser.add_argument("--kills", type=int, default=500, help="at least this many SIGKILLs")
    parser.add_argument("--seed", type=int, default=0, help="that of the first random plan")
    parser.add_argument("--only-random", action="store_true", help="leave out the written plans")
    parser.add_argument("--plans", nargs="+", help="run only these, such as keys:merge")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="processes")
    parser.add_argument("--replay", type=Scenario.parse, help="run the scenario that failed")
    parser.add_argument("--effort", choices=EFFORTS, default="full", help="for --replay")
    parser.add_argument("--copy-on-write", action="store_true", help="for --replay")
    options = parser.parse_args(arguments)
    if options.replay is None:
        return torture(options)
    with Simulator(options.effort, copy_on_write=options.copy_on_write) as simulator:
        simulator.run(options.replay)
    print(f"{options.replay} passed, with {total(simulator.counts, 'images'):,} images")
    return 0


if __name__ == "__main__":
    sys.exit(main())
