"""Labyrinth players from an agent or a name: a built-in player, a run directory, a model file or a shipped agent."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sb3_lab.errors import UserError, format_suggestion
from sb3_lab.games.labyrinth.lookahead import LookAhead
from sb3_lab.games.labyrinth.policy import MoveNetwork
from sb3_lab.runs.directory.loading import list_pretrained_ids, load
from sb3_lab_envs.labyrinth.observations import Observation
from sb3_lab_envs.labyrinth.opponents import BUILT_IN, BatchPlayer, Player, as_player

LOOKAHEAD_SUFFIX = "+lookahead"


def labyrinth_player(who: Any, lookahead: bool = False, trust: Collection[str] = ()) -> Player:
    """Return a player for ``opponent=``, which is also a callable from an observation to a flat action.

    :param who: An agent, or a name. The suffix ``+lookahead`` enables the look-ahead.
    :param lookahead: Search one reply ahead. It requires an agent with ``LabyrinthPolicy``.
    :param trust: Your own modules that a saved model may import.
    """
    if isinstance(who, str | Path):
        name = str(who).removesuffix(LOOKAHEAD_SUFFIX)
        who, lookahead = _load_by_name(name, trust), lookahead or name != str(who)
    return _to_player(who, lookahead)


def _load_by_name(name: str, trust: Collection[str]) -> Any:
    if name.lower() in BUILT_IN:
        return name
    if Path(name).expanduser().exists() or Path(f"{name}.zip").expanduser().exists() or name in list_pretrained_ids():
        return load(name, trust=trust, device="cpu")
    names = [*BUILT_IN, *(shipped for shipped in list_pretrained_ids() if shipped.startswith("Labyrinth"))]
    raise UserError(
        f"No player or run is called {name!r}.{format_suggestion(name, names)} Use {', '.join(names)} or a run."
    )


class NetworkPlayer(BatchPlayer):
    """The best move of a `LabyrinthPolicy` network, on any board and with any number of players."""

    def __init__(self, network: MoveNetwork) -> None:
        self.network = network

    def act(self, observations: Observation) -> np.ndarray:
        with torch.no_grad():
            return self.network.best(observations, None)[0].cpu().numpy()


def _to_player(agent: Any, lookahead: bool = False) -> Player:
    """A player from a trained agent, or from anything else that ``opponent=`` accepts."""
    network = getattr(agent, "q_net", None)
    if isinstance(network, MoveNetwork):
        return LookAhead(network, agent.gamma) if lookahead else NetworkPlayer(network)
    if lookahead:
        raise UserError(
            f"lookahead=True needs an agent with LabyrinthPolicy, got {getattr(agent, 'policy_class', agent)!r}."
        )
    try:
        return as_player(agent)
    except ValueError as error:
        raise UserError(str(error)) from error
