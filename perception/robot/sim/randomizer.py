"""Adaptive domain randomization (Akkaya et al., 2019).

Some episodes pin one parameter at one of its bounds. That bound then moves outwards or inwards according to their
success rate. With P parameters there are 2P bounds, and a bound's id is its index in the flattened (P, 2) array.
"""

from collections.abc import Sequence

import numpy as np

from perception.robot.sim.dynamics import PARAMETERS, Dynamics, RandomizationConfig, as_bounds, sample_dynamics

NO_BOUND = -1
"""The bound id of an episode that tests no bound."""

_BOUNDARY_SAMPLING_PROB = 0.5
_STEPS_TO_WIDEST = 12  # The number of moves that take a bound from its innermost position to its outermost.


class Randomizer:
    """Samples each episode's dynamics. In the adaptive mode, the bounds of the `adaptable` parameters move."""

    def __init__(self, config: RandomizationConfig, adaptable: Sequence[str]) -> None:
        self._config = config
        self.bounds = as_bounds(config.initial_ranges)
        """(P, 2) the present low and high bound of each parameter."""
        low, high = self.bounds.T

        # A range can shrink to the point in it that is nearest to nominal, and can grow to the parameter's widest.
        nominal = np.array([parameter.nominal for parameter in PARAMETERS.values()])
        widest = np.array([parameter.widest for parameter in PARAMETERS.values()])
        self._innermost = nominal.clip(low, high)[:, None]
        self._outermost = np.stack([np.minimum(widest[:, 0], low), np.maximum(widest[:, 1], high)], axis=1)

        self._movable_bound_ids = np.zeros(0, int)
        if config.mode == "adaptive":
            is_adaptable = np.isin(list(PARAMETERS), adaptable)
            has_room = self._outermost != self._innermost
            self._movable_bound_ids = np.flatnonzero(has_room & is_adaptable[:, None])

        self.counts = np.zeros((2, self.bounds.size))
        """(2, 2P) the numbers of successes and of episodes at each bound, since that bound was last evaluated."""
        self.pending_counts = np.zeros_like(self.counts)
        """The counts that `adapt` has yet to add to `counts`. Distributed training sums them over its processes."""

    def draw(self, num_envs: int, num_joints: int, rng: np.random.Generator) -> tuple[Dynamics, np.ndarray]:
        """Returns the dynamics of `num_envs` new episodes, and the id of the bound that each tests, or NO_BOUND."""
        bounds = np.tile(self.bounds, (num_envs, 1, 1))
        bound_ids = np.full(num_envs, NO_BOUND)
        if len(self._movable_bound_ids):
            env_ids = np.flatnonzero(rng.random(num_envs) < _BOUNDARY_SAMPLING_PROB)
            tested_ids = rng.choice(self._movable_bound_ids, len(env_ids))
            bound_ids[env_ids] = tested_ids
            parameter_ids = tested_ids // 2
            # Both ends of the parameter's range are set to the tested bound.
            bounds[env_ids, parameter_ids] = self.bounds.ravel()[tested_ids, None]
        return sample_dynamics(bounds, num_joints, rng), bound_ids

    def record(self, bound_ids: np.ndarray, succeeded: np.ndarray) -> None:
        """Counts finished episodes, given the bound (n,) that each tested and whether (n,) it succeeded."""
        is_test = bound_ids != NO_BOUND
        successes, episodes = self.pending_counts
        np.add.at(successes, bound_ids[is_test], succeeded[is_test])
        np.add.at(episodes, bound_ids[is_test], 1)

    def adapt(self) -> None:
        """Evaluates each bound that has had enough episodes, and moves it by one step if its success rate says so."""
        self.counts += self.pending_counts
        self.pending_counts[:] = 0
        successes, episodes = self.counts
        has_enough_episodes = episodes >= self._config.trials
        success_rate = successes / episodes.clip(min=1)

        directions = np.zeros(self.bounds.size, int)
        directions[has_enough_episodes & (success_rate >= self._config.widen_at)] = 1
        directions[has_enough_episodes & (success_rate <= self._config.narrow_at)] = -1
        moves = directions.reshape(-1, 2) * (self._outermost - self._innermost) / _STEPS_TO_WIDEST

        lowest = np.minimum(self._outermost, self._innermost)
        highest = np.maximum(self._outermost, self._innermost)
        self.bounds = (self.bounds + moves).clip(lowest, highest)
        self.counts[:, has_enough_episodes] = 0
