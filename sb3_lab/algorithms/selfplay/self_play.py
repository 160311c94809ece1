"""``SelfPlayDQN``: the DQN, playing every seat of a turn-based game and learning from all of their turns."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.vector.utils import create_empty_array
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_lab.algorithms.base.replay_batch import Transitions
from sb3_lab.algorithms.base.signature import inherit_arguments
from sb3_lab.algorithms.selfplay.aec_games import AECGames
from sb3_lab.algorithms.selfplay.pool import Pool
from sb3_lab.algorithms.selfplay.turn_based import TurnBasedEnv, find_turn_based_class
from sb3_lab.algorithms.selfplay.turns import EpisodeBuilder, NegamaxBuilder, RoundRobinBuilder, Step
from sb3_lab.common.envs.vec_env import make_vec_env
from sb3_lab.common.multiagent.registry import convert_to_aec, find_game_creator, is_game
from sb3_lab.dqn.dqn import DQN
from sb3_lab.dqn.layers import enable_noise, find_noisy_layers
from sb3_lab.dqn.networks import get_action_values, masked_argmax
from sb3_lab.engine.interface import Switch
from sb3_lab.errors import DivergenceError, UserError
from sb3_lab.masks import MaskSource, sample_legal_actions
from sb3_lab.registry import get_game_specs
from sb3_lab.storage.archive import File

FIRST_MILESTONE, MILESTONE_RATIO = 20_000, 3  # timesteps
_TRUNCATION_INFOS = {"TimeLimit.truncated": False}, {"TimeLimit.truncated": True}


@inherit_arguments
class SelfPlayDQN(DQN):
    """`DQN` trained by self-play on a turn-based game. A timestep is one move in one game.

    :param env: A PettingZoo AEC environment, or a list of them; or the id or ``VecEnv`` of any turn-based game.
    :param pool: The opponents' probabilities: ``current`` (the learner), ``frozen`` (its snapshots) and, if the game
        has them, a built-in player's name or ``opponent`` (the environment's own). Each game has a default.
    :param frozen_copies: The number of snapshots.
    :param freeze_interval: Timesteps between snapshots, each of which replaces the oldest.
    :param negamax: Bootstrap from the opponent's negated value instead of the mover's next turn. ``"auto"`` does so if
        random games show a deterministic two-player zero-sum game with perfect information.
    :param exploration_temperature: The temperature of Boltzmann exploration, in addition to epsilon-greedy; 0 disables
        it.
    :param random_opening: Each game opens with a uniformly sampled number of random moves, from 0 to this.
    """

    stored_attributes: ClassVar[tuple[str, ...]] = (
        *("pool", "frozen_copies", "freeze_interval", "negamax", "exploration_temperature", "random_opening"),
        *("uses_negamax", "milestones", "_queues_turns", "_draws_by_value", "_openings"),
    )
    transient_attributes: ClassVar[tuple[str, ...]] = ("_pool", "_turns")
    _pool: Pool
    _turns: RoundRobinBuilder | EpisodeBuilder | NegamaxBuilder

    def __init__(
        self,
        policy: Any,
        env: Any,
        *args: Any,
        pool: Mapping[str, float] | None = None,
        frozen_copies: int = 3,
        freeze_interval: int = 20_000,
        negamax: Switch = "auto",
        exploration_temperature: float = 0.0,
        random_opening: int = 0,
        **kwargs: Any,
    ) -> None:
        self.pool = None if pool is None else dict(pool)
        self.frozen_copies, self.freeze_interval, self.negamax = frozen_copies, freeze_interval, negamax
        self.exploration_temperature, self.random_opening = float(exploration_temperature), random_opening
        self.uses_negamax = self._queues_turns = self._draws_by_value = False
        self._openings = np.zeros(0, np.int64)  # the random moves of each environment's game
        self.milestones: list[tuple[int, dict[str, Tensor]]] = []  # timesteps and weights, for ratings
        if isinstance(env, str):
            if creator := find_game_creator(env):
                creator.shared_policy = False
            env = make_vec_env(creator or env)
        super().__init__(policy, env, *args, **kwargs)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, TurnBasedEnv):
            return env
        if (games := list(env) if isinstance(env, list | tuple) else [env]) and all(map(is_game, games)):
            return AECGames([convert_to_aec(game) for game in games])
        venv = DQN._wrap_env(env, verbose, monitor_wrapper)
        if venv.has_attr("make_game"):
            return AECGames.from_vec_env(venv)
        if game := find_turn_based_class(venv.observation_space):
            return game(venv)
        names = " or ".join(game.name for game in get_game_specs() if game.turn_based)
        raise UserError(f"Self-play needs {names} or a PettingZoo AEC game, with 2 or more players. Else use dqn.")

    def save(
        self,
        path: File,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
        for_playing: bool = False,
    ) -> None:
        super().save(path, [*(exclude or ()), *["milestones"] * for_playing], include, for_playing)

    def _setup_model(self) -> None:
        if self.history_length not in (0, "auto"):
            raise UserError(f"Self-play has no memory, so history_length must be 0, not {self.history_length!r}.")
        self.history_length = 0
        if self.max_cost is not None:
            raise UserError(f"self-play cannot hold max_cost={self.max_cost}: a game's cost belongs to no one seat.")
        if isinstance(self.env, AECGames) and (flatten := self.env.for_policy.flatten):
            self.nested_observation_space = flatten.nested
        super()._setup_model()
        if isinstance(self.env, TurnBasedEnv):
            self._pool = self._create_pool(self.env)  # again, since only now has the network its statistics

    def _setup_buffer(self) -> None:
        env: Any = self.env
        if is_new := isinstance(env, TurnBasedEnv) and not (hasattr(self, "_pool") and self._pool.env is env):
            self._queues_turns, self.uses_negamax = not env.moves_in_rounds, self._should_use_negamax(env)
        super()._setup_buffer()
        if is_new:
            self._pool = self._create_pool(env)
            self._turns = self._create_transition_builder()

    def _create_pool(self, env: TurnBasedEnv) -> Pool:
        self.pool = dict(env.default_pool) if self.pool is None else self.pool
        return Pool(self.pool, self.frozen_copies, self.policy.q_net, env)  # type: ignore[arg-type]

    def _should_use_negamax(self, env: TurnBasedEnv) -> bool:
        if self.negamax not in (True, False, "auto"):
            raise UserError(f"negamax must be True, False or 'auto', not {self.negamax!r}.")
        if self.negamax is True and (env.n_seats != 2 or env.moves_in_rounds):
            raise UserError(f"negamax=True needs a PettingZoo game with two seats, got n_seats={env.n_seats}.")
        return self.n_steps == 1 and env.is_open_duel if self.negamax == "auto" else bool(self.negamax)

    def apply_settings(self) -> None:
        if self.uses_negamax and self.n_steps > 1:
            raise UserError(f"With negamax, n_steps must be 1, got {self.n_steps}.")
        self._draws_by_value = self.exploration_temperature > 0  # a graph cannot branch on the number itself
        super().apply_settings()

    def _create_transition_builder(self) -> RoundRobinBuilder | EpisodeBuilder | NegamaxBuilder:
        env, n_envs = self._pool.env, self.n_envs
        if env.moves_in_rounds:
            return RoundRobinBuilder(env)
        obs, flags = create_empty_array(env.observation_space, n_envs), np.zeros(n_envs, bool)
        masks = np.zeros((n_envs, size), bool) if (size := self._get_stored_mask_size()) else None
        example = Step(obs, np.zeros(n_envs, np.int64), obs, np.zeros(n_envs, np.float32), flags, flags, masks)
        return (NegamaxBuilder if self.uses_negamax else EpisodeBuilder)(env, example)

    def _set_mask_source(self, source: MaskSource | None) -> None:
        has_changed = source != self.mask_source
        super()._set_mask_source(source)
        if has_changed and hasattr(self, "_turns"):
            self._turns = self._create_transition_builder()

    def _make_replay_buffer(self, n_envs: int) -> buffers.ReplayBuffer:
        space = self.observation_space  # A loaded agent has no environment to ask.
        seat_count = 1 if self._queues_turns else find_turn_based_class(space).seats_in(space)
        return super()._make_replay_buffer(self.n_envs * seat_count)

    def _on_environment_reset(self) -> None:
        super()._on_environment_reset()
        self._turns = self._create_transition_builder()
        for seat in range(len(self._pool.seated)):
            self._pool.resample_seats(self._rng, seat, np.arange(self.n_envs))
        self._openings = np.zeros(self.n_envs, np.int64)

    def _compute_actions(self, observations: Any, masks: Tensor | None, explore: bool = True) -> Tensor:
        if not (explore and self._draws_by_value):
            return super()._compute_actions(observations, masks, explore)
        network = get_action_values(self.q_net)
        with enable_noise(find_noisy_layers(self.q_net)):
            values = network.head.values(network.outputs(observations))
        gumbel_noise = -(-torch.rand_like(values).clamp(min=1e-20).log()).log()
        return masked_argmax(values + self.exploration_temperature * gumbel_noise, masks)

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        actions, _ = super()._sample_action(*args, **kwargs)
        self._pool.override_actions(actions, self._last_obs, self._last_masks)
        if self.random_opening:
            self._apply_random_opening(actions, self._pool.env.ages)
        return actions, actions

    def _apply_random_opening(self, actions: np.ndarray, ages: np.ndarray) -> None:
        drawn = self._rng.integers(self.random_opening + 1, size=self.n_envs)
        self._openings = np.where(ages == 0, drawn, self._openings)
        opening = ages < self._openings
        masks = np.ones((self.n_envs, self._actions.size), bool) if self._last_masks is None else self._last_masks
        actions[opening] = self._actions.to_space(sample_legal_actions(self._rng, masks[opening]))

    def _store_transition(
        self,
        replay_buffer: buffers.ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        env, has_masks = self._pool.env, bool(self._get_stored_mask_size())
        if self.uses_negamax:  # A duel that is cut off counts as over.
            outcome = new_obs, env.gains, env.ages == 0, np.zeros_like(dones), self._last_masks if has_masks else None
        else:
            cut = np.array([info.get("TimeLimit.truncated", False) for info in infos])
            masks = replay_buffer.expected_masks if has_masks else None  # type: ignore[attr-defined]
            outcome = self._get_next_observations(new_obs, dones, infos), reward, dones, cut, masks
        for step in self._turns.record(self._pool.movers, Step(self._last_obs, buffer_action, *outcome)):
            self._add_transition(replay_buffer, step)
        self._pool.resample_seats(self._rng, env.seats[dones], dones.nonzero()[0])
        self._last_obs = new_obs

    def _add_transition(self, buffer: Any, step: Step) -> None:
        infos = [_TRUNCATION_INFOS[is_truncated] for is_truncated in step.truncations.tolist()]
        masks = [] if step.masks is None else [step.masks]
        try:
            buffer.add(step.observations, step.reached, step.actions, step.rewards, step.dones, infos, *masks)
        except DivergenceError as error:
            raise DivergenceError(f"At step {self.num_timesteps}: {error}") from None

    def _prepare_batch(self, batch: Transitions) -> Transitions:
        batch = super()._prepare_batch(batch)
        return batch._replace(discounts=-batch.discounts) if self.uses_negamax else batch

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        assert self.replay_buffer is not None
        if self.replay_buffer.size():  # it stays empty until a move of every environment has led somewhere
            super().train(gradient_steps, batch_size)

    def _on_step(self) -> None:
        super()._on_step()
        if self._n_calls % max(self.freeze_interval // self.n_envs, 1) == 0:
            self._pool.freeze(self.policy.q_net)  # type: ignore[arg-type]
        is_due = self.num_timesteps >= FIRST_MILESTONE * MILESTONE_RATIO ** len(self.milestones)
        if is_due and not self._pool.env.players:  # built-in players are a better measure
            self.milestones.append((self.num_timesteps, copy.deepcopy(dict(self.q_net.state_dict()))))

    def earlier_selves(self) -> dict[int, Self]:
        """Return an agent for each rating snapshot, keyed by its ``num_timesteps``."""
        selves = {}
        for timesteps, weights in self.milestones:
            earlier = selves[timesteps] = copy.copy(self)
            earlier.policy = copy.deepcopy(self.policy)
            earlier.q_net = earlier.policy.q_net
            earlier.q_net.load_state_dict(weights)
        return selves
