"""A PettingZoo ``ParallelEnv`` as one Gymnasium environment, whose episode is a game of the whole team."""

import itertools
import time
from typing import Any, Literal, NamedTuple, Self

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from sb3_lab.common.envs.stepping import copy_value
from sb3_lab.common.multiagent.seat_spaces import SeatSpaces
from sb3_lab.common.spaces.structure import MASK_KEY
from sb3_lab.errors import UserError

SEATS_KEY = "seats"
MAX_REPLAY_STEPS = 10_000
PROBE_RESET_COUNT = 8
PROBE_EPISODE_COUNT, PROBE_STEP_COUNT = 30, 1_000


class SeatResult(NamedTuple):
    """``is_active`` says that the seat acts in the next step. One that neither acted nor will has no observation."""

    observation: Any = None
    info: Any = None
    is_active: bool = False
    has_acted: bool = False
    reward: float = 0.0
    terminated: bool = False


class SeatResults(list[SeatResult]):
    def __deepcopy__(self, memo: Any) -> Self:
        return self  # it holds copies already, and a VecEnv copies each info


class TeamEnv(gym.Env):
    """Has the spaces, observation and info of one seat. ``info["seats"]`` has those of all, for `TeamVecEnv`.

    ``step`` takes a list with an action of ``action_space`` for each seat, or the ``ParallelEnv``'s own dict.
    Its reward is the sum over the seats, divided by ``seat_count``.
    """

    def __init__(self, parallel_env: Any, seat_index: bool | Literal["auto"] = "auto") -> None:
        if not getattr(parallel_env, "possible_agents", None):
            raise UserError(f"{type(parallel_env).__name__} needs possible_agents, a list of every agent that may act.")
        self.parallel_env, self._agents = parallel_env, list(parallel_env.possible_agents)
        self.seat_count = len(self._agents)
        self.has_seat_index = _needs_seat_index(parallel_env) if seat_index == "auto" else seat_index
        self._spaces = SeatSpaces(parallel_env, self.has_seat_index)
        self.observation_space, self.action_space = self._spaces.observation_space, self._spaces.action_space
        self.seat_spaces = self.observation_space, self.action_space  # which no outer wrapper hides
        self.metadata = {"render_modes": [], **getattr(parallel_env, "metadata", {})}
        self.render_mode = getattr(parallel_env, "render_mode", None)
        self.observations: dict[Any, Any] = {}  # the ParallelEnv's own, of the agents that act next
        self.has_masks = MASK_KEY in self._start_episode(0)[1]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._start_episode(int(self.np_random.integers(2**31)) if seed is None else seed, options)

    def _start_episode(self, seed: int, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._seed, self._options, self._history, self.observations = seed, options, list[Any](), {}
        observations, infos = self.parallel_env.reset(seed=seed, **({"options": options} if options else {}))
        if not self.parallel_env.agents:
            raise UserError("agents=[] after reset(). Check the game with pettingzoo.test.parallel_api_test.")
        return self._collect_results(observations, {}, {}, {}, infos)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if isinstance(action, list):
            seats = (seat for seat, agent in enumerate(self._agents) if agent in self.observations)
            action = {self._agents[seat]: self._spaces.decode_action(seat, action[seat]) for seat in seats}
        elif not isinstance(action, dict):
            raise UserError(f"A team needs an action for each of its {self.seat_count} seats, got action={action!r}.")
        if len(self._history) < MAX_REPLAY_STEPS:
            self._history.append([action[agent] for agent in self.observations])
        _, rewards, _, truncations, _ = result = self.parallel_env.step(action)
        observation, info = self._collect_results(*result)
        is_over = not self.observations
        truncated = is_over and any(truncations.values())
        return observation, float(sum(rewards.values())) / self.seat_count, is_over and not truncated, truncated, info

    def _collect_results(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any
    ) -> tuple[Any, dict[str, Any]]:
        previous, self.observations, results = self.observations, {}, SeatResults()
        live_agents = set(self.parallel_env.agents)
        for seat, agent in enumerate(self._agents):
            terminated = bool(terminations.get(agent))
            is_active = agent in live_agents and not (terminated or truncations.get(agent))
            if not (is_active or agent in previous):
                results.append(SeatResult())
                continue
            if is_active and agent not in observations:
                raise UserError(f"{agent!r} is in agents, but the observations are for {list(observations)}.")
            observation = copy_value(observations[agent] if agent in observations else previous[agent])
            if is_active:
                self.observations[agent] = observation
            info = {key: copy_value(value) for key, value in infos.get(agent, {}).items()}
            encoded = self._spaces.encode_observation(seat, observation)
            info, reward = self._spaces.encode_info(seat, observation, info), float(rewards.get(agent, 0.0))
            results.append(SeatResult(encoded, info, is_active, agent in previous, reward, terminated))
        first = next(result for result in results if (result.is_active if self.observations else result.has_acted))
        info = first.info | {SEATS_KEY: results}
        if costs := [np.sum(result.info["cost"]) for result in results if result.info and "cost" in result.info]:
            info["cost"] = float(sum(costs)) / self.seat_count
        return first.observation, info

    def measure_episode_limit(self, costly_seconds: float) -> int | None:
        """PettingZoo declares no limit, so this is the step at which a random episode is truncated.

        None, after three steps, if each takes ``costly_seconds`` or more for each seat.
        """
        if all(self._time_first_step() >= costly_seconds * self.seat_count for _ in range(3)):
            return None
        rewards, truncated = play_random_episode(self, 0, PROBE_STEP_COUNT)
        return len(rewards) if truncated else None

    def _time_first_step(self) -> float:
        actions = [_sample_action(self, result) for result in self.reset(seed=0)[1][SEATS_KEY]]
        start_time = time.perf_counter()
        self.step(actions)
        return time.perf_counter() - start_time

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()

    def get_state(self) -> dict[str, Any]:
        """The episode's seed and actions. If this raises, a resumed run starts new episodes."""
        if len(self._history) >= MAX_REPLAY_STEPS:
            raise OverflowError(f"the episode has more than {MAX_REPLAY_STEPS} steps")
        episode = {"seed": self._seed, "options": self._options, "actions": self._history}
        return episode | {"observations": list(self.observations.values()), "rng": self.np_random}

    def set_state(self, state: dict[str, Any]) -> None:
        self.np_random = state["rng"]
        self._start_episode(state["seed"], state["options"])
        for actions in state["actions"]:
            self.step(dict(zip(self.observations, actions, strict=True)))
        if not data_equivalence(list(self.observations.values()), state["observations"], exact=True):
            raise ValueError("the same seed and actions gave other observations")


def _needs_seat_index(env: Any) -> bool:
    """Whether the seats differ in their spaces, or two of them start every episode with equal observations."""
    seat_spaces = [(env.observation_space(agent), env.action_space(agent)) for agent in env.possible_agents]
    if any(pair != seat_spaces[0] for pair in seat_spaces):
        return True
    starts = (env.reset(seed=seed)[0].values() for seed in range(PROBE_RESET_COUNT))
    return all(any(itertools.starmap(data_equivalence, itertools.combinations(start, 2))) for start in starts)


def play_random_episode(team: TeamEnv, seed: int, max_steps: int) -> tuple[list[list[float]], bool]:
    """Each step's rewards by seat, and whether the game truncated the episode."""
    team.action_space.seed(seed)
    info, rewards, truncated = team.reset(seed=seed)[1], list[list[float]](), False
    while team.observations and len(rewards) < max_steps:
        *_, truncated, info = team.step([_sample_action(team, result) for result in info[SEATS_KEY]])
        rewards.append([result.reward for result in info[SEATS_KEY]])
    return rewards, truncated


def is_cooperative(parallel_env: Any) -> bool:
    """Whether the seats' rewards do not cancel under random play, in single steps or over whole episodes."""
    team, episodes = TeamEnv(parallel_env, seat_index=False), list[Any]()
    while len(episodes) < PROBE_EPISODE_COUNT and (steps_left := PROBE_STEP_COUNT - sum(map(len, episodes))):
        episodes.append(play_random_episode(team, len(episodes), steps_left)[0])
    returns = np.array([np.sum(rewards, axis=0) for rewards in episodes])
    has_rival_returns = len(episodes) >= PROBE_EPISODE_COUNT // 3 and _is_variance_reduced(returns, 0.25)
    return not (has_rival_returns or _is_variance_reduced(np.concatenate(episodes), 0.5))


def _is_variance_reduced(rewards: np.ndarray, ratio: float) -> bool:
    """The sum over seats has 0 times the seats' total variance if zero-sum, and 1 times it if they are independent."""
    return bool(rewards.sum(axis=1).var() + 1e-12 < ratio * rewards.var(axis=0).sum())


def _sample_action(team: TeamEnv, result: SeatResult) -> Any:
    is_masked = result.is_active and MASK_KEY in result.info and isinstance(team.action_space, gym.spaces.Discrete)
    return team.action_space.sample(np.asarray(result.info[MASK_KEY], np.int8) if is_masked else None)
