"""Random programs on random schedules, held to the model.

To look at one seed: `COLLECTIVES_SEEDS=1234:1235 pytest tests/simulation/test_random_schedules.py -k model`.
"""

import os
from collections import Counter

import pytest
from program_player import play
from random_programs import Programs
from small_limits import shrink

SEEDS = range(*map(int, os.environ.get("COLLECTIVES_SEEDS", "0:2100").split(":")))
BATCH = 300


def run_seed(seed):
    programs = Programs(seed)
    with pytest.MonkeyPatch.context() as monkeypatch:
        shrink(monkeypatch, programs.payload_tags, programs.buffer_limit)
        try:
            return play(programs, seed)
        except BaseException as error:
            error.add_note(f"Seed {seed}: {programs}")
            raise


@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_the_runtime_keeps_to_the_model(first):
    outcomes = Counter()
    for seed in range(first, min(first + BATCH, SEEDS.stop)):
        outcomes += run_seed(seed)[0]
    assert outcomes["received"] <= outcomes["sent"] - outcomes["withdrawn"]


def test_the_programs_reach_every_outcome():
    assert {outcome for seed in range(150) for outcome in run_seed(seed)[0]} == {
        *("sent", "received", "withdrawn", "stepped", "timed out", "gave up"),
        *("lost a sender", "lost a sender halfway", "lost a receiver", "lost a step"),
        *("interrupted a send", "interrupted a receive", "interrupted a step"),
    }


def test_a_seed_always_gives_the_same_run():
    first, second = ([run_seed(seed) for seed in range(40)] for _ in range(2))
    assert first == second
    assert len({ended_at for _, ended_at in first}) == 40
