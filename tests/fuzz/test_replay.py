"""Each fuzzing target, on its seeds and on a fixed series of their mutations. Needs no atheris."""

import random

import pytest

from tests.fuzz import files, kafka  # noqa: F401 - it registers its targets
from tests.fuzz.registry import TARGETS

# Inputs with which `make fuzz` once found a bug.
FOUND = {}


def mutated(seed, chance):
    data = bytearray(seed)
    for _ in range(chance.choice([1, 1, 2, 4])):
        at, size = chance.randint(0, len(data)), chance.choice([1, 1, 1, 6])
        data[at : at + chance.choice([0, size, size, size])] = chance.randbytes(size)
    return bytes(data[: chance.randint(0, len(data))] if chance.random() < 0.1 else data)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_finds_no_bug(name):
    (run, make_seeds), chance = TARGETS[name], random.Random(name)
    seeds, count = make_seeds(), 20 if run.__module__ == files.__name__ else 1500
    mutations = [mutated(chance.choice(seeds), chance) for _ in range(count)]
    for data in [b"", *seeds, *map(bytes.fromhex, FOUND.get(name, ())), *mutations]:
        try:
            run(data)
        except BaseException as error:
            error.add_note(f"the input was {data.hex()}")
            raise
