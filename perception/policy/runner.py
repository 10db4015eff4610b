"""The stages of training on state, in order, and all that resuming them needs."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from perception.console import Progress
from perception.policy.config import PolicyConfig
from perception.policy.distributed import DistributedContext
from perception.policy.learners import Imitation, Reinforcement, script_adviser
from perception.policy.vec_env import TaskEnv

_TITLES = {
    "teacher_imitation": "Teaching the teacher its script",
    "teacher": "Training the teacher",
    "imitation": "Imitating the teacher",
    "policy": "Training the policy",
}


class Runner:
    def __init__(self, config: PolicyConfig, env: TaskEnv, team: DistributedContext) -> None:
        self._config, self._env, self._team, self._randomizer = config, env, team, env.episodes.randomizer
        self.pupil = Reinforcement(env, config.ppo, ["actor"], config.memory == "recurrent", team)
        self._distils = config.distil.teacher != "none" and config.start_from is None
        self._teacher = None
        if self._distils and config.distil.teacher == "privileged":
            self._teacher = Reinforcement(env, config.ppo, ["actor", "privileged"], False, team)
            self._teacher.start_skilled()
        if self._distils or config.start_from:
            self.pupil.start_skilled()
        self.success: dict[str, list[float]] = {stage: [] for stage in _TITLES}
        """Percent of each iteration's episodes, while exploring."""
        self.bounds: list[np.ndarray] = []
        """(P, 2) after each iteration of the policy's PPO."""

    def state(self) -> dict[str, Any]:
        bounds = {"history": np.array(self.bounds), "now": self._randomizer.bounds, "tally": self._randomizer.tally}
        return {
            "ppo": self.pupil.algorithm.save(),
            "success": self.success["policy"],
            "earlier_success": {stage: values for stage, values in self.success.items() if stage != "policy"},
            "teacher": self._teacher and self._teacher.algorithm.save(),
            "bounds": {name: torch.tensor(values) for name, values in bounds.items()},
        }

    def resume(self, stored: dict[str, Any]) -> None:
        self.pupil.algorithm.load(stored["ppo"], None, True)
        self.success |= stored.get("earlier_success", {}) | {"policy": stored["success"]}
        if self._teacher:
            self._teacher.algorithm.load(stored["teacher"], None, True)
        if stored["bounds"] is not None:
            history, self._randomizer.bounds, self._randomizer.tally = (it.numpy() for it in stored["bounds"].values())
            self.bounds = list(history)

    def _stages(self) -> Iterator[tuple[str, int, Callable[[int], None]]]:
        config, env, distil = self._config, self._env, self._config.distil
        adviser = script_adviser(env, config.memory != "none")

        def imitating(student: Reinforcement) -> Callable[[int], None]:
            return Imitation(env, config.ppo, student.actor, adviser, distil.iterations, self._team).iterate

        if self._teacher:
            yield "teacher_imitation", distil.iterations, imitating(self._teacher)
            yield "teacher", distil.teacher_iterations, self._teacher.iterate
            adviser = self._teacher.actor
        if self._distils:
            yield "imitation", distil.iterations, imitating(self.pupil)
        yield "policy", config.iterations, self.pupil.iterate

    def _tally(self, stage: str) -> tuple[float, float]:
        """The success in percent and the mean miss, of all the team's episodes since the last tally."""
        episodes, world = self._env.episodes, self._env.episodes.environment
        ended = np.array(episodes.outcomes or np.stack([world.task.succeeded(world), world.task.miss(world)], axis=1))
        episodes.outcomes.clear()
        self._randomizer.news = self._team.total(self._randomizer.news) * (stage == "policy")
        self._randomizer.adapt()
        successes, miss, count = self._team.total(np.append(ended.sum(axis=0), len(ended)))
        return float(100 * successes / count), float(miss / count)

    def run(self) -> Iterator[tuple[str, float]]:
        """Yields the stage and the mean miss after each iteration."""
        for stage, length, iterate in self._stages():
            record = self.success[stage]
            if len(record) >= length:
                continue
            self._env.restart(staggered=True)
            self.pupil.actor.reset()
            with Progress(_TITLES[stage], length, len(record)) as progress:
                while len(record) < length:
                    iterate(len(record))
                    success, miss = self._tally(stage)
                    record.append(success)
                    self.bounds += [self._randomizer.bounds] * (stage == "policy")
                    progress.update(len(record), f"({np.mean(record[-5:]):.0f}% {self._config.task.name})")
                    yield stage, miss
