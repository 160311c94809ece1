"""`play`'s parsed flags, from which a game's window or web server is created."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sb3_lab.errors import UserError
from sb3_lab.registry import get_game_specs
from sb3_lab.runs.directory.loading import get_pretrained_directory

if TYPE_CHECKING:
    from sb3_lab.runs.factory.open_run import OpenedRun


@dataclass(frozen=True)
class PlayRequest:
    """The command's flags, with ``env`` filled in and ``agent`` opened as ``trained``."""

    env: str
    agent: str | None
    trained: OpenedRun | None
    watch: bool
    seats: list[str] | None
    lookahead: bool
    best: bool
    env_kwargs: dict[str, Any]
    seed: int | None
    trust: list[str]
    web: bool
    host: str | None
    port: int | None
    no_browser: bool
    log_folder: str | None

    def validate_no_seats(self) -> None:
        """Reject ``--seats`` and ``--lookahead`` for a game without opponents."""
        if self.seats or self.lookahead:
            seated = " and ".join(game.name for game in get_game_specs() if game.opponent)
            raise UserError(f"--seats and --lookahead are for {seated}, not {self.env}. Leave them out.")


def open_agent(run: str, best: bool = False, trust: list[str] | None = None) -> OpenedRun:
    from sb3_lab.runs.factory.open_run import open_run  # needs torch, which a game without an agent does not

    return open_run(run, best, trust or ())


def open_shipped_agent(env_id: str) -> OpenedRun:
    return open_agent(str(get_pretrained_directory(env_id).path))
