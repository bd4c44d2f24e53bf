"""kvlog's promises, as checks of a ledger. To add one, mark a generator of faults `@check`."""

import collections
import functools
import itertools
import math

from tests.soak.user import JOBS, LOGS, TIMED

CHECKS = []
_ROUNDING = 1e-5
Row = collections.namedtuple("Row", "name sender id lane offset")


class History:
    """A ledger's entries, with the indexes that several checks need."""

    def __init__(self, entries):
        self.entries = entries
        self.offers = {name: entry for entry in entries["offered"][::-1] for name in entry.names}
        self.confirmed_at = {name: e.at for e in entries["confirmed"][::-1] for name in e.names}
        self.sightings = [(entry, Row(*row)) for entry in entries["seen"] for row in entry.rows]
        self.keyed = {entry.name: entry for entry in entries["keyed"][::-1]}
        self.offsets = {row.name: row.offset for _, row in self.sightings}

    @functools.cached_property
    def lookups(self):
        """Each with the place where it began, and all that was offered under its key."""
        began = {entry.id: entry.at for entry in self.entries["beginning"]}
        by_key = collections.defaultdict(list)
        for entry in self.keyed.values():
            by_key[entry.key].append(entry)
        return [(each, began[each.id], by_key[each.key]) for each in self.entries["looked_up"]]

    @functools.cached_property
    def erasures(self):
        """For each key, where each of its erases began and returned. A killed one never does."""
        returned = {entry.id: entry.at for entry in self.entries["erased"]}
        spans = collections.defaultdict(list)
        for entry in self.entries["erasing"]:
            spans[entry.key].append((entry.at, returned.get(entry.id, math.inf)))
        return spans

    def confirmed_before(self, name, at):
        return self.confirmed_at.get(name, at) < at

    @functools.cached_property
    def deliveries(self):
        """For each log and marker: each message's first delivery by name, in the ledger's order."""
        first = collections.defaultdict(dict)
        for entry, row in self.sightings:
            if entry.marker is not None and row.name in self.offers:
                first[entry.log, entry.marker].setdefault(row.name, (entry.at, row))
        return first

    @functools.cached_property
    def ordered_deliveries(self):
        return {
            (log, marker): first
            for (log, marker), first in self.deliveries.items()
            if log != TIMED and marker not in JOBS
        }

    @functools.cached_property
    def jobs_by_key(self):
        """For each lane and key: its jobs, in the order in which they ended."""
        jobs = collections.defaultdict(list)
        for entry in self.entries["job"]:
            jobs[entry.lane, entry.key].append(entry)
        return jobs


def check(function):
    CHECKS.append(function)
    return function


def faults(entries):
    """The faults that each check finds, for those that find any."""
    history = History(entries)
    return {each.__name__: found for each in CHECKS if (found := list(each(history)))}


@check
def nothing_fails(history):
    yield from (entry.why for entry in history.entries["failed"])


@check
def only_what_was_added_is_read(history):
    for entry, row in history.sightings:
        if row.name not in history.offers or history.offers[row.name].log != entry.log:
            yield f"log {entry.log} has {row}, which nobody added to it"


@check
def markers_get_what_is_confirmed(history):
    return _missed(history, history.confirmed_at)


@check
def markers_get_what_add_has_returned(history):
    """Readers see only what is confirmed, so it is owed to those that read after the actors."""
    for over in history.entries["over"]:
        names = (name for entry in history.entries["returned"] for name in entry.names)
        yield from _missed(history, dict.fromkeys(names, over.at))


def _missed(history, owed_from):
    """A marker is owed all that was added after it existed; from a log that removes nothing, all.

    From a compacted log, all that is still there in the end.
    """
    created = {(entry.log, entry.marker): entry.at for entry in history.entries["marker"]}
    began = {entry.id: entry.at for entry in history.entries["catching_up"]}
    last = {(entry.log, entry.marker): entry for entry in history.entries["caught_up"]}
    for (log, marker), caught_up in last.items():
        if LOGS[log].get("when_full") == "drop_oldest":
            continue
        since = created.get((log, marker), caught_up.at) if "delete_when_read" in LOGS[log] else 0
        delivered, until = history.deliveries[log, marker], began[caught_up.id]
        for name, at in owed_from.items():
            offer = history.offers[name]
            owed = offer.log == log and since < offer.at and at < until
            if LOGS[log].get("compact"):
                owed = owed and name in history.deliveries[log, "latecomer"]
            if owed and name not in delivered:
                yield f"marker {marker} of log {log} never got {name}"


@check
def an_identity_names_one_message(history):
    names = {}
    for entry, row in history.sightings:
        if (other := names.setdefault((entry.log, row.sender, row.id), row.name)) != row.name:
            yield f"{row.sender} {row.id} in log {entry.log} names both {other} and {row.name}"


@check
def a_message_looks_the_same_to_all(history):
    """Its producer and each reader see one identity, lane and offset. So it is stored once."""
    rows = {}
    for entry, row in history.sightings:
        if (other := rows.setdefault(row.name, row)) != row:
            yield f"log {entry.log} showed {other}, and then {row}"


@check
def a_lane_keeps_its_order(history):
    """A message comes after those that were confirmed, or added by the same call, before it."""
    for (log, marker), delivered in history.ordered_deliveries.items():
        newest, last_of_call = {}, {}
        for name, (_, row) in delivered.items():
            offer = history.offers[name]
            ahead = newest.get(row.lane, (0, None))
            if history.confirmed_at.get(name, ahead[0]) < ahead[0]:
                yield f"marker {marker} of log {log} got {ahead[1]} before the older {name}"
            newest[row.lane] = max(ahead, (offer.at, name))
            place = offer.names.index(name)
            if last_of_call.get((offer.at, row.lane), -1) > place:
                yield f"marker {marker} of log {log} got {name} after a later one of its call"
            last_of_call[offer.at, row.lane] = place


@check
def an_offset_names_one_message(history):
    names = {}
    for entry, row in history.sightings:
        if (other := names.setdefault((entry.log, row.lane, row.offset), row.name)) != row.name:
            yield f"log {entry.log} has {other} at the offset of {row}"


@check
def offsets_rise(history):
    for (log, marker), delivered in history.ordered_deliveries.items():
        last = {}
        for _, row in delivered.values():
            if row.offset <= last.get(row.lane, -1):
                yield f"marker {marker} of log {log} first got {row} after offset {last[row.lane]}"
            last[row.lane] = row.offset


@check
def jobs_keep_the_order_of_their_key(history):
    """They may go back and repeat. But none first ends after a later one of its key."""
    for (lane, key), jobs in history.jobs_by_key.items():
        firsts = list(dict.fromkeys(job.offset for job in jobs))
        for before, offset in itertools.pairwise(firsts):
            if offset < before:
                yield f"in lane {lane}, key {key}'s job {offset} first ended after {before}"


@check
def jobs_of_one_key_never_overlap(history):
    began = {entry.id: entry.at for entry in history.entries["beginning"]}
    for (lane, key), jobs in history.jobs_by_key.items():
        last = {}
        for job in jobs:
            if (other := last.get(job.scope)) and began[job.id] < other.at:
                yield f"in lane {lane}, key {key}'s jobs {other.offset} and {job.offset} overlap"
            last[job.scope] = job


@check
def nothing_is_delivered_before_its_time(history):
    dues = {name: entry.due for entry in history.entries["scheduled"] for name in entry.names}
    given = [(entry, row.name) for entry, row in history.sightings if entry.marker]
    for entry, name in [*given, *((entry, entry.name) for entry in history.entries["attempt"])]:
        if name in dues and entry.time < dues[name] - _ROUNDING:
            yield f"marker {entry.marker} got {name} {dues[name] - entry.time:.6f} s early"


@check
def a_retry_waits_for_its_time(history):
    """A kill may lose an attempt, which then comes again under its number."""
    dues = {}
    for entry in history.entries["put_off"]:
        following = entry.marker, entry.name, entry.attempt + 1
        dues[following] = min(entry.due, dues.get(following, math.inf))
    for entry in history.entries["attempt"]:
        due = dues.get((entry.marker, entry.name, entry.attempt), math.inf)
        if entry.attempt > 1 and entry.time < due - _ROUNDING:
            what = f"attempt {entry.attempt} of {entry.name}"
            yield f"marker {entry.marker} began {what} {due - entry.time:.6f} s early"


@check
def a_cursor_repeats_nothing(history):
    counts = collections.Counter(
        (entry.marker, row.name)
        for entry, row in history.sightings
        if entry.marker and entry.marker.startswith("cursor")
    )
    yield from (f"{cursor} got {name} {n} times" for (cursor, name), n in counts.items() if n > 1)


@check
def a_transaction_is_whole_or_absent(history):
    for offer in history.entries["offered"]:
        if offer.atomic and offer.log == "kept":
            delivered = history.deliveries["kept", "latecomer"]
            lanes = {delivered[name][1].lane if name in delivered else None for name in offer.names}
            if len(lanes) > 1:
                yield f"the transaction {offer.names} is in the lanes {lanes}"


@check
def a_counter_has_no_gap_and_no_repeat(history):
    stored = (history.keyed.get(name) for name in history.deliveries["conditional", "latecomer"])
    counts = [entry.count for entry in stored if entry and entry.key == "counter"]
    for place, count in enumerate(counts, 1):
        if count != place:
            yield f"the counter has {count} in place of {place}"
            return


@check
def what_was_refused_is_not_stored(history):
    for entry in history.entries["refused"]:
        if entry.name in history.offsets:
            yield f"{entry.name} was refused, and is at offset {history.offsets[entry.name]}"


@check
def an_idempotency_key_names_one_message(history):
    seen = [entry for entry in history.keyed.values() if entry.name in history.offsets]
    names = {}
    for entry in [*seen, *history.entries["resolved"]]:
        if (text := entry.idempotency_key) and names.setdefault(text, entry.name) != entry.name:
            yield f"{text} stands for both {names[text]} and {entry.name}"


@check
def a_lookup_gives_only_its_key_in_order(history):
    for lookup, _, _ in history.lookups:
        offsets = [history.offsets[name] for name in lookup.names]
        keys = {history.keyed[name].key for name in lookup.names if name in history.keyed}
        if keys - {lookup.key} or offsets != sorted(set(offsets)):
            yield f"{lookup.how} of {lookup.key} gave the keys {keys}, at the offsets {offsets}"


@check
def a_lookup_misses_nothing(history):
    """It comes as far as the newest that was confirmed before it began, unless that may be gone."""
    for lookup, began, offers in history.lookups:
        owed = [each for each in offers if history.confirmed_before(each.name, began)]
        if not owed:
            continue
        newest = max(owed, key=lambda each: history.offsets[each.name])
        offset = history.offsets[newest.name]
        if lookup.how == "read" and not LOGS[lookup.log].get("compact"):
            missing = {each.name for each in owed} - set(lookup.names)
        elif lookup.names and history.offsets[lookup.names[-1]] >= offset:
            continue
        elif lookup.names and lookup.how == "get":
            missing = {newest.name}
        elif lookup.time - newest.time >= LOGS[lookup.log].get("ttl", math.inf):
            continue
        else:
            # Whoever has had an older value must get the tombstone too, or an error.
            holds_value = lookup.names and not history.keyed[lookup.names[-1]].deleted
            deleted = not holds_value and any(
                each.deleted and each.at < lookup.at
                for each in offers
                if history.offsets.get(each.name, offset) >= offset
            )
            erasures = history.erasures[lookup.key]
            erased = any(start < lookup.at and end > newest.at for start, end in erasures)
            missing = set() if deleted or erased else {newest.name}
        if missing:
            yield f"{lookup.how} of {lookup.key} at entry {lookup.at} missed {sorted(missing)[:5]}"


@check
def what_was_erased_is_never_found(history):
    for lookup, began, _ in history.lookups:
        starts = [start for start, end in history.erasures[lookup.key] if end < began]
        for name in lookup.names:
            if history.confirmed_before(name, max(starts, default=0)):
                yield f"{lookup.how} of {lookup.key} at entry {lookup.at} gave the erased {name}"
