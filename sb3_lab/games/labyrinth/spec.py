"""Labyrinth's `GameSpec`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gymnasium import spaces

from sb3_lab.errors import UserError
from sb3_lab.registry import GameSpec, MeasureSpec, import_reference, make_lazy_function

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

    from sb3_lab.config.settings import Config


def _resolve_opponent(kwargs: dict[str, Any], trust: Sequence[str]) -> dict[str, Any]:
    """Load the run or model file that ``opponent`` names; the environment resolves only built-in players."""
    if "opponent" not in kwargs:
        return kwargs
    player = import_reference("sb3_lab.games.labyrinth.opponents:labyrinth_player")
    return kwargs | {"opponent": player(kwargs["opponent"], trust=trust)}


def _validate_config(config: Config, env: VecEnv) -> None:
    if config.algorithm.masks_each_factor and isinstance(env.action_space, spaces.MultiDiscrete):
        raise UserError(f"{config.algo} masks each factor alone, so it needs action_mode flat or phased, not factored.")


def _get_opponent_name(kwargs: Mapping[str, Any]) -> str | None:
    return None if kwargs.get("players") == 1 else kwargs.get("opponent", "greedy")


LABYRINTH = GameSpec(
    "Labyrinth",
    ("Labyrinth-v0", "Labyrinth5x5-v0"),
    algo="dqn",
    policies={
        "LabyrinthPolicy": "sb3_lab.games.labyrinth.policy:LabyrinthPolicy",
        "LabyrinthPassagePolicy": "sb3_lab.games.labyrinth.policy:LabyrinthPassagePolicy",
        "LabyrinthRawPolicy": "sb3_lab.games.labyrinth.raw_policy:LabyrinthRawPolicy",
        "LabyrinthActorCriticPolicy": "sb3_lab.games.labyrinth.actor_critic:LabyrinthActorCriticPolicy",
        "LabyrinthCnnPolicy": "sb3_lab.policies.labyrinth_cnn:LabyrinthCnnPolicy",
    },
    trusted={"features_extractor": ["sb3_lab.policies.labyrinth_cnn:LabyrinthExtractor"]},
    measures=(
        # With one player, every finished game has the same return.
        MeasureSpec(
            "turns_per_target",
            "turns per target",
            "turns",
            ".3f",
            per="targets_found",
            when={"players": 1},
            inverse_label="targets a turn",
        ),
        MeasureSpec("win_rate", "win rate", "is_success", ".1%", is_rate=True),
    ),
    n_eval_envs=100,
    makes_gif=True,
    prepare_keywords=_resolve_opponent,
    check=_validate_config,
    opponent=_get_opponent_name,
    turn_based="sb3_lab.games.labyrinth.every_seat:EverySeat",
    tournament=make_lazy_function("sb3_lab.games.labyrinth.matches:prepare_tournament"),
    window=make_lazy_function("sb3_lab.games.labyrinth.window.game:open_window"),
    web=make_lazy_function("sb3_lab.games.labyrinth.web.server:serve"),
)
