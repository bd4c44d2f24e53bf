"""Plans: options, and steps for two users that take turns at each "switch", or act at once at "&".

A fault strikes in the middle part. If it is a death, a process of its own does that part, while the
users of the first part keep open whatever they had open.
"""

import random
from typing import NamedTuple

from tests.simulator.api_user import ApiUser
from tests.simulator.job_user import JobUser
from tests.simulator.key_user import TOMBSTONE_TTL, KeyUser
from tests.simulator.queues import QueueUser
from tests.simulator.store_user import ContendingUser, StoreUser

USERS = {
    "api": ApiUser,
    "store": StoreUser,
    "journal": ContendingUser,
    "queue": QueueUser,
    "keys": KeyUser,
    "jobs": JobUser,
}


class Plan(NamedTuple):
    user: type
    options: dict
    before: list
    during: list
    after: list
    cuts_before: bool = True
    """Whether the power is cut in the first part too."""


def make_plan(name):
    """`name` is a kind of user, a colon, and a seed or the name of a written plan."""
    kind, _, seed = name.partition(":")
    user = USERS[kind]
    if not seed.isdigit():
        own = {"keys": WITH_KEYS, "journal": JOURNALED, "jobs": WITH_JOBS}
        options, text = own.get(kind, WRITTEN)[seed]
        parts = [[step for step in part.split(";") if step.strip()] for part in text.split("|")]
        return Plan(user, options, *parts, cuts_before=kind not in own)
    chance = random.Random(name)
    options = user.random_options(chance)
    before, during, after = (
        [user.random_step(chance, options) for _ in range(count)]
        for count in (chance.choice([0, 8, 12, 16]), 5, 4)
    )
    if chance.random() < 0.5:
        before += ["close", "switch", "close"]  # so that nobody outlives a death
    return Plan(user, options, before, during, after)


DURABLE, LAX = {"durable": True}, {"durable": False}
WHEN_READ = {"durable": True, "delete_when_read": True}

# Short plans that bring about one hazard each, as "before | during | after".
WRITTEN = {
    "create": (DURABLE, "| send 0 30 | send 0 40"),
    "append": (DURABLE, "send 0 3000 | send 0 9000 | send 0 40"),
    "append-alone": (DURABLE, "send 0 3000; close | send 0 7000 | inspect; send 0 40"),
    "roll": (DURABLE, "send 0 30; tidy 2; wait 70 | send 0 40; tidy 2 | send 0 7000; wait 70"),
    "write": (DURABLE, "drain a | write 0 30; write 1 3000; write 0 40 | look; drain a"),
    "write-alone": (DURABLE, "drain a; close | write 0 30; write 0 40; confirm | look; drain a"),
    "unconfirmed": (DURABLE, "drain a; send 0 30 | write 0 40; inspect; drain a | confirm"),
    "write-large": (DURABLE, "write 0 30 | write 0 9000; write 0 40; confirm | write 0 50"),
    "write-lax": (DURABLE, "look | write 0 30 | switch; durable no; look"),
    "lax-small": (LAX, "drain a; send 0 30; drain a | send 0 40; drain a; send 1 50 | send 0 60"),
    "lax-mixed": (LAX, "drain a | send 0 30; send 0 9000; send 0 40; send 0 50 | drain a; tidy 2"),
    "lax-kept": (LAX, "send 0 30; tidy 2; switch | send 0 40; send 1 9000; close | send 1 50"),
    "lax-roll": (LAX, "send 0 5000; send 0 5000; wait 70 | send 0 5000 | send 0 50"),
    "lax-close": (LAX, "send 0 30 | send 0 9000; close | send 0 40; close"),
    "lax-drain": (LAX, "drain a; send 0 9000 | drain a | send 0 40; drain a"),
    "unsure-roll": (LAX, "drain a; send 0 9000 | drain a | wait 70; send 0 5000"),
    "unsure-switch": (LAX, "drain a; send 0 9000 | drain a | durable yes; send 0 7000"),
    "new-marker": (LAX, "send 0 30 | drain Bé | drain Bé; send 0 40"),
    "trim": (
        WHEN_READ,
        "drain a; send 0 30; wait 70; send 0 7000 | drain a; trim | trim; send 0 50",
    ),
    "configure": (LAX, "send 0 5000 | durable yes | look; close; look; durable yes; send 1 40"),
    "reset": (DURABLE, "drain a; send 0 30; drain a | reset a | drain a; send 0 40; drain a"),
    "forget": (DURABLE, "drain a; other | forget a; other | send 0 30"),
    "skip": (DURABLE, "send 0 30 | skip 0; skip 1 | drain a; send 1 40"),
    "lax-skip": (LAX, "send 0 30 | skip 0 | send 0 40"),
    "holes": (LAX, "send 0 30 | holes 0 | send 0 40"),
    "queue-create": ({}, "| send 30; sync | send 40; sync"),
    "queue-turn": ({}, "send 3000; sync | send 2000 2500; take 1; sync | send 50; sync"),
    "queue-close": ({}, "send 3000; close | send 2000; close | send 50; take 1"),
}
STORE_ONLY = ("forget", "skip", "lax-skip", "holes")

_BOTH = "spread 30 3000 & spread 3000 30"
_READ = "spread 30 30 & drain a 9"
_SMALL = "spread 30 - & spread 40 50"
_OPEN = "spread 30 30; switch; look"
_NEARLY_HALF = "spread 5000 5000"
_LAX_HALF = "spread 4000 4000; spread 4000 400"
_LEAVING = "spread 7000 -; close & spread 7000 -"
_FILLING = "spread 5800 5800 & spread 5800 5800"
_HALF = "spread 5000 5000; spread 3000 30"
JOURNALED = {
    "lanes": (DURABLE, "look | spread 30 30; spread 3000 5000 | spread 40 40"),
    "half": (DURABLE, f"{_NEARLY_HALF} | spread 3000 3000 | spread 40 40"),
    "laps": (DURABLE, f"{_HALF}; {_NEARLY_HALF} | {_HALF}; {_HALF} | {_HALF}; {_HALF}"),
    "lax-laps": (LAX, f"drain a; {_LAX_HALF} | {_LAX_HALF}; {_LAX_HALF} | drain a; {_LAX_HALF}"),
    "quiet": (DURABLE, "spread 30 30; write 0 3000 | tidy 2 | spread 40 40"),
    "past": (DURABLE, "spread 30 30 | spread 9000 40; spread 50 9000 | spread 60 60"),
    "close": (DURABLE, "spread 30 30; close | spread 30 3000; close | spread 40 40"),
    "resize": (DURABLE, "spread 30 3000 | resize; spread 50 50; resize | spread 40 40"),
    "inherit": (DURABLE, "| write 0 30; spread 30 3000 | inspect; spread 40 40"),
    "roll": (DURABLE, "spread 30 30; wait 70; spread 40 - | tidy 2 | spread 50 50"),
    "disorder": (DURABLE, "spread 30 30 | write 0 1000; write 0 1000; write 0 1000 |"),
    "lax": (DURABLE, "spread 30 30; durable no | spread 40 40; durable yes | spread 50 50"),
    "trim": (WHEN_READ, "drain a; spread 30 30; drain a | trim | spread 40 40"),
    "shared": (DURABLE, f"{_OPEN} | {_SMALL}; {_BOTH} | {'; '.join([_SMALL] * 6)}"),
    "shared-start": (DURABLE, f"look; switch; look | {_BOTH} | {_BOTH}"),
    "shared-half": (DURABLE, f"{_NEARLY_HALF} | {_BOTH} | {_BOTH}"),
    "shared-full": (DURABLE, f"{_OPEN} | {_FILLING} | {_FILLING}; {_FILLING}"),
    "shared-close": (DURABLE, f"{_BOTH} | spread 40 40 & close | {_BOTH}; spread 40 40 & close"),
    "shared-read": (DURABLE, f"drain a; {_OPEN} | {_READ} | {'; '.join([_READ] * 4)}"),
    "shared-look": (DURABLE, f"{_HALF} | tidy 2 & glance; {_HALF} & verify | close & glance"),
    "shared-resize": (DURABLE, f"{_OPEN} | {_BOTH}; resize & spread 40 40 | resize & glance"),
    "shared-lane": (DURABLE, f"{_OPEN} | {'; '.join([_LEAVING] * 6)} |"),
    "shared-switch": (LAX, f"{_OPEN} | spread 40 40 & durable yes | {_SMALL}"),
}

KEYED = {"durable": True, "compact": False, "tombstone_ttl": TOMBSTONE_TTL}
COMPACTED = KEYED | {"compact": True}
ZSTD = {"compression": "zstd"}
_FRAMES = "put a; close; put b; close; put a; close"  # enough settled ones for a run of the index
_FILES = "put a:5000 b:5000 c; wait 70; put a:5000 b; wait 70"

WITH_KEYS = {
    "lookup": (KEYED, f"{_FRAMES}; get a; put b; close; put c | close; put a; get b | spoil; look"),
    "lax-lookup": (
        KEYED | LAX,
        "put a; close | put b:5000; put a:5000; put b:5000; get a | write_back; put c",
    ),
    "expect": (KEYED, f"{_FRAMES}; expect a; close | expect a; expect a 1 | expect a"),
    "repeat": (KEYED, "once a x; put b; put b; close | once a y | once a y; once a x"),
    "lax-repeat": (KEYED | LAX, "once a x | once a y 3; once a z; close | once a y 3"),
    "receipt": (COMPACTED, "once a x; put a; close | compact | once a x"),
    "cut": (
        KEYED | {"ttl": 100},
        "drain a; once a x; wait 40; put b; wait 65 | trim | put c; count",
    ),
    "zstd": (KEYED | ZSTD, "put a:9000 | put b:9000 a:30; once a x 3 | get a"),
    "compact": (COMPACTED, f"{_FRAMES}; put c; drain a 1; get a | compact | put a; drain a"),
    "lax-compact": (
        COMPACTED | LAX | {"ttl": 1000},  # with which files are not merged
        "put a b; close; wait 70; put a:5000 | compact | put b",
    ),
    "merge": (COMPACTED, f"drain a; {_FILES}; put a; drain a 1; get a | compact | count; put b"),
    "merge-repair": (COMPACTED, f"{_FILES}; put a; close | compact | close; repair; put b"),
    "zstd-merge": (COMPACTED | ZSTD, f"{_FILES}; put a:9000 a:9000 c | compact | get c"),
    "tombstones": (
        COMPACTED,
        "put a b:9000 s@1; wait 70; put -a -s@0 c; wait 170; put -c | compact | put a",
    ),
    "erase": (KEYED, "put a:5000 b; wait 70; put b a; drain a 1; get a | erase a | erase a; put b"),
    "erase-lanes": (KEYED, "put s@1; put s@0; put s@1; put -s@0 | erase s | get s"),
    "erase-written": (KEYED, "put b | write a b | switch; erase a"),
    "compact-written": (COMPACTED, "put a b; wait 70; write a; switch | compact | put b"),
    "erase-letter": (KEYED, "put b a; bury a | erase a | erase a"),
    "erase-error": (KEYED, "put b a; choke a | erase a | erase a"),
    "erase-original": (KEYED, "put b a; tidy 2; keep | erase a | erase a"),
    "erase-forgotten": (KEYED, "put a; choke a | forget | erase a"),
    "erase-unsynced": (KEYED | LAX, "put b; close | put a:5000 | erase a"),
    "lost": (KEYED | LAX, "put b; close | put a:5000 |"),
    "erase-unfinished": (KEYED, "put b; wait 70 | put a:5000 | erase a"),
    "erase-compacted": (COMPACTED, f"{_FILES}; put b; put -a; wait 170 | compact | erase a"),
    "erase-trimmed": (KEYED | {"ttl": 100}, "put a; wait 170; put b | trim | erase a"),
}

QUEUED = KEYED | {"delete_when_read": True}
_FAILED = "put a b a b c; work none abc"  # five errors are too many for a record
_WAITING = "plan 1000 a*25; put c; plan 2000 b*27"

WITH_JOBS = {
    "spill": (KEYED, "put a b a b c | work none abc | wait 1000; drain; wait 1000; work none b"),
    "rows": (KEYED, "put a a a a a b b b b b b | work none ab; wait 2000; work none b | finish"),
    "scheduled": (KEYED, f"{_WAITING}; put d | work lane; wait 1000; work lane | finish"),
    "by-key": (KEYED, "put a b c s a b d; plan 1000 a b | work key abcs | wait 2000; work key b"),
    "in-order": (KEYED, f"{_WAITING}; put c; work lane c | wait 2000; work lane b | drain"),
    "consumer": (KEYED, f"{_WAITING} | poll; wait 1000; poll | put d; poll"),
    "lax": (KEYED | LAX, "put b; close | put a:5000 a a b c; work none abc | put c:5000; drain"),
    "trim": (
        QUEUED,
        "put c; wait 70; put a a a b b; wait 70; put c; work none ab"
        " | trim; wait 2000; work none b; trim | trim",
    ),
    "compact": (
        COMPACTED,
        "put a b c s; plan 1000 a d; work none abcs; wait 70; put b | compact; work none b | drain",
    ),
    "erase": (KEYED, f"{_FAILED} | erase a | erase a"),
    "erase-finished": (KEYED, f"{_FAILED}; wait 2000 | work none bc | erase a"),
    "erase-trimmed": (QUEUED, f"{_FAILED}; wait 2000; put d | work none; trim | erase a"),
    "erase-reset": (KEYED, f"{_FAILED} | reset | erase a"),
    "reset": (KEYED, f"plan 1000 d; {_FAILED} | reset; work none abc | work none"),
    "skip": (KEYED, f"{_FAILED} | skip b | work none"),
    "copy": (KEYED, f"plan 1000 d; {_FAILED}; close | move | move; work none"),
    "copy-idle": (KEYED, "put a; drain; close | move | move"),
    "copy-again": (KEYED, f"{_FAILED}; copy; wait 2000; put b; work none ab; close | move | move"),
    "repair": (KEYED, f"plan 1000 a; {_FAILED}; close; tear | repair | repair; work none abc"),
    "torn": (KEYED, f"plan 1000 a; {_FAILED}; tear | work none abc | work none"),
}


def written_plans(log_users):
    for name in WRITTEN:
        users = ["store"] if name in STORE_ONLY else log_users
        yield from (f"{user}:{name}" for user in (["queue"] if "queue" in name else users))


def journal_plans():
    return [f"journal:{name}" for name in JOURNALED]


def plans_with_keys():
    return [f"keys:{name}" for name in WITH_KEYS]


def plans_with_jobs():
    return [f"jobs:{name}" for name in WITH_JOBS]
