"""The table of environments, and their registration with Gymnasium."""

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

if TYPE_CHECKING:
    from sb3_lab_envs.simulator import Simulator

NAMESPACE = "sb3_lab"


class Registration(NamedTuple):
    simulator: str
    defaults: dict[str, Any]
    reward_threshold: float | None = None


GAMES = {
    "Labyrinth-v0": Registration("sb3_lab_envs.labyrinth.simulator:LabyrinthSimulator", {"size": 7}),
    "Labyrinth5x5-v0": Registration("sb3_lab_envs.labyrinth.simulator:LabyrinthSimulator", {"size": 5}),
    "FlappyBird-v0": Registration("sb3_lab_envs.flappy.simulator:FlappySimulator", {}),
    "FlappyBirdPixels-v0": Registration("sb3_lab_envs.flappy.simulator:FlappyPixelsSimulator", {}),
    "Reacher-v0": Registration("sb3_lab_envs.reacher.simulator:ReacherSimulator", {}, reward_threshold=30.0),
}


def get_game_name(env_id: str) -> str | None:
    """Return the plain name if ``env_id`` is any spelling of one of our environments."""
    module, _, name = env_id.rpartition(":")
    name = name.removeprefix(f"{NAMESPACE}/")
    return name if name in GAMES and module in ("", "sb3_lab", "sb3_lab_envs") else None


def make_simulator(game: str, n_envs: int, **kwargs: Any) -> Simulator:
    """Build the simulator of a name in ``GAMES``. Keywords can never name code to import."""
    simulator_class: Any = load_env_creator(GAMES[game].simulator)
    known = list(inspect.signature(simulator_class).parameters)[1:]
    if unknown := [name for name in kwargs if name not in known]:
        raise TypeError(f"{game} has no keyword {unknown[0]!r}. Its keywords are: {', '.join(known)}.")
    return simulator_class(n_envs, **{**GAMES[game].defaults, **kwargs})


def register_games() -> None:
    for name in GAMES:
        for env_id in (f"{NAMESPACE}/{name}", name):
            if env_id not in gym.registry:
                _register(env_id, name)


def _register(env_id: str, name: str) -> None:
    gym.register(
        env_id,
        entry_point="sb3_lab_envs.adapters:SimulatorEnv",
        vector_entry_point="sb3_lab_envs.adapters:SimulatorVectorEnv",
        kwargs={"game": name},
        reward_threshold=GAMES[name].reward_threshold,
        # The adapter makes its own checks; these two wrappers would cost as much as a step.
        order_enforce=False,
        disable_env_checker=True,
    )
