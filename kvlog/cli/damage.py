"""`kvlog verify` and `kvlog repair`."""

import datetime

import typer

import kvlog
from kvlog.cli.arguments import AnyLog, Location, existing
from kvlog.cli.terminal import counted, say
from kvlog_store.findings import Loss


def verify(location: Location, log: AnyLog = None) -> None:
    """Check everything that is stored, and change nothing. Exits 1 on damage."""
    report = kvlog.verify(existing(location), log)
    for found in report.logs:
        intact = counted(found.messages, "message")
        verdict = "DAMAGED" if found.damage else "NOT FULLY CHECKED"
        say(f"{found.name}: " + (f"ok, {intact}" if found.ok else f"{verdict}, {intact} intact"))
        if found.unsupported:
            say(f"  not damage: {found.unsupported}")
        for finding in found.damage:
            say(f"  {finding}")
        for finding in found.notes:
            say(f"  harmless: {finding}")
    if not report.ok:
        if report.damage and "://" not in location:
            say("'kvlog repair' saves what is intact, and keeps the damaged files aside.")
        raise typer.Exit(1)


def repair(location: Location, log: AnyLog = None) -> None:
    """Save what is intact of a damaged log, and say what was lost."""
    report = kvlog.repair(existing(location), log)
    for mended in report.logs:
        if mended.unsupported and not mended.actions:
            say(f"{mended.name}: left as it is: {mended.unsupported}")
            continue
        outcome = "repaired" if mended.damage or mended.actions else "nothing to repair"
        say(f"{mended.name}: {outcome}, {counted(mended.messages, 'message')} kept")
        for finding in mended.damage:
            say(f"  found: {finding}")
        for action in mended.actions:
            say(f"  done: {action}")
        for loss in mended.losses:
            say(f"  lost: {_describe(loss)}")
        if mended.damage and not mended.losses:
            say("  lost: nothing")
        if mended.originals:
            say(f"  the originals are in {mended.originals}")
        if mended.unsupported:
            say(f"  kept unchecked: {mended.unsupported}")
    if any(mended.unsupported for mended in report.logs):
        raise typer.Exit(1)


def _describe(loss: Loss) -> str:
    count = "an unknown number" if loss.messages is None else counted(loss.messages, "message")
    bounds: dict[str, datetime.datetime | None] = {"after": loss.after, "before": loss.before}
    times = "".join(f", {word} {time.isoformat()}" for word, time in bounds.items() if time)
    return f"{count} in partition {loss.partition}, bucket {loss.bucket}{times}"
