"""Runs the stages of training in order, and saves and restores how far they have come.

A config leaves out those that it does not need:

1. `teacher_imitation`: a teacher that reads privileged observations imitates the scripted expert, if there is one.
2. `teacher`: PPO improves that teacher.
3. `imitation`: the student imitates the teacher, or else the scripted expert.
4. `rendered_imitation`: a pixel policy's student goes on imitating, on rendered frames.
5. `policy`: PPO trains the student, which is the policy that is exported.
6. `rendered_policy`: for a pixel policy, PPO goes on, on rendered frames.

All but those two use the perception noise model.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from perception.console import Progress
from perception.policy.checkpoint import RunnerState, StoredReplay
from perception.policy.config import PolicyConfig
from perception.policy.dagger import DAggerTrainer, Expert, scripted_expert
from perception.policy.distributed import DistributedContext
from perception.policy.logs import POLICY_STAGE, IterationLog
from perception.policy.ppo import PPOTrainer, default_critic_warm_up
from perception.policy.replay_dagger import ReplayBuffer, ReplayDAggerTrainer
from perception.policy.vec_env import TaskEnv
from perception.policy.videos import is_video_due

_STAGE_TITLES = {
    "teacher_imitation": "Pretraining the teacher on the scripted expert",
    "teacher": "Training the teacher",
    "imitation": "Imitating the teacher",
    POLICY_STAGE: "Training the policy",
}
_RENDERED_STAGE_TITLES = {
    "rendered_imitation": "Imitating the teacher on rendered frames",
    "rendered_policy": "Training the policy on rendered frames",
}
_PROGRESS_WINDOW = 5  # Iterations over which the success beside the progress bar is averaged.


class _Stage(NamedTuple):
    name: str
    num_iterations: int
    trainer: PPOTrainer | DAggerTrainer | ReplayDAggerTrainer
    env: TaskEnv


class Runner:
    def __init__(
        self,
        config: PolicyConfig,
        env: TaskEnv,
        context: DistributedContext,
        make_rendered_env: Callable[[], TaskEnv] | None = None,
    ) -> None:
        """`make_rendered_env` is for a pixel policy. It is called only if a stage on rendered frames is left."""
        self._make_rendered_env = make_rendered_env
        self._titles = _STAGE_TITLES | (_RENDERED_STAGE_TITLES if make_rendered_env else {})
        self._replay_trainer: ReplayDAggerTrainer | None = None
        self._resumed_replay: StoredReplay | None = None
        self._config = config
        self._env = env
        self._context = context
        self._randomizer = env.episodes.randomizer

        is_recurrent = config.memory == "recurrent"
        self.student = PPOTrainer(env, config.ppo, ["actor"], recurrent=is_recurrent, context=context)
        if config.imitates or config.start_from:
            self.student.mark_pretrained()

        self._teacher = None
        if config.imitates and config.distil.teacher == "privileged":
            self._teacher = PPOTrainer(env, config.ppo, ["actor", "privileged"], recurrent=False, context=context)
            if config.task.has_expert():
                self._teacher.mark_pretrained()

        self._critic_warm_up = {
            "teacher": default_critic_warm_up(config.distil.teacher_iterations),
            POLICY_STAGE: default_critic_warm_up(config.iterations),
        }
        self.success_percent: dict[str, list[float]] = {stage: [] for stage in self._titles}
        """By stage: the success in each iteration so far, with exploration noise."""
        self.bounds_history: list[np.ndarray] = []
        """The randomization bounds (parameters, 2) after each iteration of the policy's PPO."""

    def state(self) -> RunnerState:
        earlier_success = dict(self.success_percent)
        policy_success = earlier_success.pop(POLICY_STAGE)
        state: RunnerState = {
            "ppo": self.student.algorithm.save(),
            "success": policy_success,
            "earlier_success": earlier_success,
            "teacher": self._teacher.algorithm.save() if self._teacher else None,
            "bounds": {
                "history": torch.tensor(np.array(self.bounds_history)),
                "now": torch.tensor(self._randomizer.bounds),
                "tally": torch.tensor(self._randomizer.counts),
            },
            "critic_warm_up": self._critic_warm_up,
        }
        if self._replay_trainer:
            state["replay"] = self._replay_trainer.state()
        return state

    def resume(self, state: RunnerState) -> None:
        self.student.algorithm.load(state["ppo"], load_cfg=None, strict=True)
        if self._teacher:
            self._teacher.algorithm.load(state["teacher"], load_cfg=None, strict=True)
        self.success_percent.update(state["earlier_success"])
        self.success_percent[POLICY_STAGE] = state["success"]
        self._critic_warm_up = state["critic_warm_up"]
        self._resumed_replay = state.get("replay")

        bounds = state["bounds"]
        if bounds is not None:
            self.bounds_history = list(bounds["history"].numpy())
            self._randomizer.bounds = bounds["now"].numpy()
            self._randomizer.counts = bounds["tally"].numpy()

    def run(self) -> Iterator[IterationLog]:
        """Runs the iterations that are left, and yields after each."""
        for stage in self._stages():
            if self._has_iterations_left(stage.name, stage.num_iterations):
                yield from self._run_stage(stage)

    def _stages(self) -> Iterator[_Stage]:
        config = self._config
        if self._teacher:
            if config.task.has_expert():
                yield self._imitation_stage("teacher_imitation", self._teacher, self._script(self._env))
            yield self._ppo_stage("teacher", config.distil.teacher_iterations, self._teacher)
        if config.imitates:
            yield self._imitation_stage("imitation", self.student, self._expert(self._env))
            # Once PPO has begun, more imitation would undo it.
            has_begun_ppo = len(self.success_percent[POLICY_STAGE]) > 0
            if (
                self._has_iterations_left("rendered_imitation", config.pixels.imitation_iterations)
                and not has_begun_ppo
            ):
                yield self._rendered_imitation_stage()
                self._replay_trainer = None
        yield self._ppo_stage(POLICY_STAGE, config.iterations, self.student)
        if self._has_iterations_left("rendered_policy", config.pixels.ppo_iterations):
            self.student.switch_environment(self._rendered_env, config.pixels.num_steps_per_env)
            yield _Stage("rendered_policy", config.pixels.ppo_iterations, self.student, self._rendered_env)

    def _has_iterations_left(self, name: str, num_iterations: int) -> bool:
        return name in self.success_percent and len(self.success_percent[name]) < num_iterations

    @cached_property
    def _rendered_env(self) -> TaskEnv:
        assert self._make_rendered_env is not None
        return self._make_rendered_env()

    def _script(self, env: TaskEnv) -> Expert:
        return scripted_expert(env, student_has_memory=self._config.memory != "none")

    def _expert(self, env: TaskEnv) -> Expert:
        """Whom the student imitates in `env`."""
        return self._teacher.actor if self._teacher else self._script(env)

    def _rendered_imitation_stage(self) -> _Stage:
        config = self._config
        device = self._context.device
        env = self._rendered_env
        self._replay_trainer = ReplayDAggerTrainer(
            student=self.student.actor,
            rendered=ReplayBuffer(env, self._expert(env), config.pixels.num_steps_per_env, device),
            unrendered=ReplayBuffer(self._env, self._expert(self._env), config.ppo.num_steps_per_env, device),
            num_iterations=config.pixels.imitation_iterations,
            context=self._context,
        )
        if self._resumed_replay:
            self._replay_trainer.resume(self._resumed_replay)
        return _Stage("rendered_imitation", config.pixels.imitation_iterations, self._replay_trainer, env)

    def _ppo_stage(self, name: str, num_iterations: int, trainer: PPOTrainer) -> _Stage:
        configured_warm_up = self._config.ppo.critic_warm_up
        trainer.critic_warm_up = self._critic_warm_up[name] if configured_warm_up is None else configured_warm_up
        return _Stage(name, num_iterations, trainer, self._env)

    def _imitation_stage(self, name: str, learner: PPOTrainer, expert: Expert) -> _Stage:
        num_iterations = self._config.distil.iterations
        trainer = DAggerTrainer(self._env, self._config.ppo, learner.actor, expert, num_iterations, self._context)
        return _Stage(name, num_iterations, trainer, self._env)

    def _run_stage(self, stage: _Stage) -> Iterator[IterationLog]:
        success_history = self.success_percent[stage.name]
        first_iteration = len(success_history)
        stage.env.restart(staggered=True)
        self.student.actor.reset()

        with Progress(self._titles[stage.name], stage.num_iterations, first_iteration) as progress:
            for iteration in range(first_iteration, stage.num_iterations):
                update = stage.trainer.run_iteration(iteration)
                if stage.name == POLICY_STAGE:
                    self._adapt_randomization()
                else:
                    self._randomizer.pending_counts[:] = 0  # Only the policy's own episodes may move the bounds.
                success_percent, final_distance = self._collect_outcomes(stage.env)
                success_history.append(success_percent)

                recent_success = np.mean(success_history[-_PROGRESS_WINDOW:])
                progress.update(iteration + 1, f"({recent_success:.0f}% {self._config.task.name})")
                video_is_due = is_video_due(iteration + 1, stage.num_iterations, self._config.videos)
                yield IterationLog(
                    stage=stage.name,
                    iteration=iteration + 1,
                    success_percent=success_percent,
                    final_distance=final_distance,
                    update=update,
                    rewards=stage.env.take_mean_rewards(),
                    episode=stage.env.last_episode if video_is_due else None,
                )

    def _adapt_randomization(self) -> None:
        """Moves the bounds by the episodes of all processes, so that every process keeps the same ones."""
        self._randomizer.pending_counts = self._context.all_reduce_sum(self._randomizer.pending_counts)
        self._randomizer.adapt()
        self.bounds_history.append(self._randomizer.bounds)

    def _collect_outcomes(self, env: TaskEnv) -> tuple[float, float]:
        """Returns the success in percent and the mean final distance, of all processes' episodes since the last call.

        If none has ended in this process, those under way are judged as they stand.
        """
        episodes = env.episodes
        if episodes.outcomes:
            outcomes = np.array(episodes.outcomes)
        else:
            outcomes = np.stack([episodes.environment.succeeded(), episodes.environment.miss()], axis=1)
        episodes.outcomes.clear()

        local_totals = np.append(outcomes.sum(axis=0), len(outcomes))
        successes, total_distance, num_episodes = self._context.all_reduce_sum(local_totals)
        return float(100 * successes / num_episodes), float(total_distance / num_episodes)
