from pathlib import Path
from types import SimpleNamespace

import pytest

from perception.pipeline.budget import Budget
from perception.pipeline.config import Counts, RunConfig
from perception.pipeline.folder import RunFolder
from perception.pipeline.pacer import Pacer
from perception.pipeline.speed_probe import Speeds


def machine(slowness):
    return Speeds(pixel=1e-6 * slowness, step=0.15 * slowness, image=0.006 * slowness, env_step=1e-5 * slowness)


def make_budget(speeds, workcell, **config):
    return Budget(RunFolder(Path(), RunConfig(**config)), speeds, workcell, photos=100)


@pytest.mark.parametrize("slowness", [1, 3])
def test_a_plan_fills_its_minutes_on_fast_and_slow_machines(slowness, workcell):
    speeds = machine(slowness)
    budget = make_budget(speeds, workcell)
    counts = budget.plan(2400)
    assert 0.7 * 2400 < counts.steps * speeds.step + budget.after_training(counts) < 0.95 * 2400
    assert counts.episodes == 100

    with_few_frames = make_budget(speeds, workcell, counts=Counts(frames=300)).plan(2400)
    assert with_few_frames.frames == 300
    assert with_few_frames.steps > counts.steps


@pytest.mark.parametrize("slowness", [1, 8])
def test_the_time_that_is_named_as_enough_is_the_least_that_is(slowness, workcell):
    budget = make_budget(machine(slowness), workcell)
    seconds = budget.seconds_for_enough()
    assert budget.plan(seconds).steps >= 500
    assert budget.plan(0.9 * seconds).steps < 500
    assert budget.total(budget.plan(seconds)) == pytest.approx(0.97 * seconds, rel=0.01)


def test_short_of_time_scoring_gives_way_to_training(workcell):
    speeds = machine(8)
    counts = make_budget(speeds, workcell).plan(780)
    with_full_scoring = make_budget(speeds, workcell, counts=Counts(episodes=30)).plan(780)
    assert counts.episodes < 10
    assert counts.steps > with_full_scoring.steps


@pytest.mark.parametrize(("rounds", "seconds_ahead"), [([0.12, 0.5, 0.8], 2 * 1.3 * 20.5), ([0.5], 50)])
def test_the_pacer_revises_once_and_later_cuts_only_the_tail(rounds, seconds_ahead, monkeypatch):
    trainer = SimpleNamespace(global_step=0, max_steps=1000, should_stop=False)
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("perception.pipeline.pacer.time", SimpleNamespace(monotonic=lambda: clock.now))
    # Each expected time is a quarter too long.
    pacer = Pacer(deadline=550, step_seconds=0.625, round_seconds=62.5, rounds=rounds, later_stages_seconds=125)

    def train(seconds_per_step):
        trainer.should_stop = False
        while not trainer.should_stop and trainer.global_step < trainer.max_steps:
            trainer.global_step += 1
            clock.now += seconds_per_step
            if trainer.global_step == 120:
                clock.now += 20  # A pseudo-labelling round.
            pacer.on_train_batch_end(trainer)
        return trainer.global_step

    assert train(0.5) == 200
    assert pacer.revised_steps == pytest.approx(200 + 0.97 * (330 - seconds_ahead) / 0.5, abs=1)
    trainer.max_steps = 780
    assert train(5.0) == 664  # Far too slow, but the learning rate still decays through 85% of the steps.
