"""Accounts as events, with snapshots: python bank.py CUSTOMER [CENTS... | erase]"""

import sys
from typing import NamedTuple

from kvlog import ConflictError, JsonCodec, LogManager

SNAPSHOT_EVERY = 20


class Account(NamedTuple):
    cents: int = 0
    events: int = 0
    lane: int = 0
    offset: int = -1  # the offset of the account's newest event

    def after(self, event):
        return Account(self.cents + event.value["cents"], self.events + 1, event.lane, event.offset)


class Bank:
    def __init__(self, manager):
        self.events = manager.open_log("accounts", partitions=4, codec=JsonCodec())
        self.snapshots = manager.open_log("snapshots", compact=True, codec=JsonCodec())

    def load(self, customer):
        """Start from the newest snapshot, and apply the events after it."""
        account, cursor = Account(), None
        if snapshot := self.snapshots.get(customer):
            account = Account(**snapshot.value)
            cursor = self.events.cursor({account.lane: account.offset + 1})
        for event in self.events.read(key=customer, after=cursor):
            account = account.after(event)
        return account

    def change(self, customer, cents):
        """Return False if the account has too little."""
        while (account := self.load(customer)).cents + cents >= 0:
            try:
                added = self.events.add({"cents": cents}, customer, expected_offset=account.offset)
                account = account.after(added.result())
            except ConflictError:
                continue  # another process came first, so decide again
            if account.events % SNAPSHOT_EVERY == 0:
                self.snapshots.add(account._asdict(), customer)
            return True
        return False

    def erase(self, customer):
        """Stop the customer's requests first, or one of them could store a new snapshot."""
        self.snapshots.erase(customer)  # first, so that a crash leaves no snapshot without events
        return self.events.erase(customer)


def serve(bank, customer, *words):
    if words == ("erase",):
        print("erased", bank.erase(customer), "events")
    else:
        for cents in map(int, words):
            print(cents, "accepted" if bank.change(customer, cents) else "refused")
    print("balance", bank.load(customer).cents)


if __name__ == "__main__":
    with LogManager("./data") as manager:
        serve(Bank(manager), *sys.argv[1:])
