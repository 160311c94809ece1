"""The scores in docs/explanation/scores.md. Each row is trained on one thread and then played on fresh seeds.

python -m benchmarks.labyrinth presets    # the DQN presets, three seeds each
python -m benchmarks.labyrinth equal-time # both policies, stock DQN and MaskablePPO, 30 s of CPU each
python -m benchmarks.labyrinth shipped    # the shipped agent, alone and with the look-ahead
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import stable_baselines3 as sb3
import torch
from stable_baselines3.common.callbacks import BaseCallback

import sb3_lab
from sb3_lab.common.evaluation import play_episodes
from sb3_lab.games.labyrinth.matches import Rules, play_match
from sb3_lab.runs.evaluation.measures import compute_wilson_interval
from sb3_lab_envs.labyrinth.table import Table

FRESH_SEED = 900_000
SMALL, RIVALS = "Labyrinth5x5-v0", ("random", "greedy", "search", "blocker")
# name: (environment, named preset, its keywords, the opponents to meet)
PRESETS: dict[str, tuple[str, str | None, dict[str, Any], tuple[str, ...]]] = {
    "default": ("Labyrinth-v0", None, {}, RIVALS),
    "factored": ("Labyrinth-v0", None, {"action_mode": "factored"}, RIVALS),
    "solo": ("Labyrinth-v0", None, {"players": 1}, ("greedy",)),
    "solo-5x5": (SMALL, None, {"players": 1}, ("greedy",)),
    "raw": ("Labyrinth-v0", "raw", {}, RIVALS),
    "raw-5x5": (SMALL, "raw", {}, ("random", "greedy")),
}


def scores(agent: Any, env_id: str, keywords: dict[str, Any], rivals: tuple[str, ...], games: int, seed: int) -> str:
    cells, illegal = [], 0
    for rival in rivals:
        env = sb3_lab.make_vec_env(env_id, 200, FRESH_SEED + 1000 * seed, env_kwargs=keywords | {"opponent": rival})
        infos = [episode.info for episode in play_episodes(agent, env, games)]
        totals = {key: sum(info[key] for info in infos) for key in ("turns", "targets_found", "is_success")}
        illegal += sum(info["illegal_actions"] for info in infos)
        solo = f"turns per target {totals['turns'] / max(totals['targets_found'], 1):.3f}"
        cells.append(solo if keywords.get("players") == 1 else f"{rival} {totals['is_success'] / games:.1%}")
    return f"{', '.join(cells)}; {illegal} illegal moves"


def presets(args: argparse.Namespace) -> None:
    for name in args.rows or PRESETS:
        env_id, named, keywords, rivals = PRESETS[name]
        config = sb3_lab.preset("dqn", env_id, named, env_kwargs=keywords)
        for seed in args.seeds:
            began = time.process_time()
            agent = sb3_lab.build(config, seed).learn(config.n_timesteps)
            about = f"{name}, seed {seed}, {time.process_time() - began:.0f} s of CPU:"
            print(about, scores(agent, env_id, config.env_kwargs, rivals, args.games, seed), flush=True)


class TimeBudget(BaseCallback):
    """Stops after so much CPU time, and runs the learner's schedules to their end over it."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.began = seconds, time.process_time()

    def _on_step(self) -> bool:
        spent = (time.process_time() - self.began) / self.seconds
        self.model._total_timesteps = int(self.model.num_timesteps / min(spent, 1.0)) + 1
        return spent < 1


def stock_dqn(keywords: dict[str, Any], seed: int) -> sb3.DQN:
    """It reads no masks, so it gets phased actions and the raw-board preset's settings."""
    config = sb3_lab.preset("dqn", SMALL, "raw").get_learner_arguments()
    shared = "buffer_size learning_starts batch_size gamma train_freq target_update_interval exploration_fraction"
    env = sb3_lab.make_vec_env(SMALL, 64, seed, env_kwargs=keywords)
    settings = {name: config[name] for name in shared.split()}
    return sb3.DQN("MultiInputPolicy", env, lambda left: 1e-3 * left, seed=seed, **settings)


def from_preset(algo: str, name: str | None = None) -> Callable[[dict[str, Any], int], Any]:
    def make(keywords: dict[str, Any], seed: int) -> Any:
        eager = {"compile": False} if algo == "dqn" else {}
        return sb3_lab.build(sb3_lab.preset(algo, SMALL, name, params=eager, env_kwargs=keywords), seed)

    return make


CONTENDERS = {
    "LabyrinthPassagePolicy": (from_preset("dqn"), "flat"),
    "LabyrinthCnnPolicy": (from_preset("dqn", "raw"), "phased"),
    "MaskablePPO": (from_preset("maskable-ppo", "raw"), "phased"),
    "SB3-DQN": (stock_dqn, "phased"),
}


def equal_time(args: argparse.Namespace) -> None:
    for name in args.rows or CONTENDERS:
        make, mode = CONTENDERS[name]
        keywords = {"action_mode": mode, "opponent": "random"}
        make(keywords, 0).learn(6_000)  # loads the kernels outside the budget
        for seed in args.seeds:
            agent = make(keywords, seed).learn(10**9, TimeBudget(args.seconds))
            result = scores(agent, SMALL, keywords, RIVALS[:3], args.games, seed)
            print(f"{name}, seed {seed}, {agent.num_timesteps:,} steps: {result}", flush=True)


def shipped(args: argparse.Namespace) -> None:
    alone, looking = (sb3_lab.labyrinth_player(args.agent, lookahead) for lookahead in (False, True))
    rows = {rival: (alone, rival, Rules(), 2 * args.games) for rival in RIVALS}
    rows["three-greedy"] = alone, "greedy", Rules(players=4), 6 * args.games
    rows["greedy-9x9"] = alone, "greedy", Rules(size=9), 2 * args.games
    rows["lookahead-blocker"] = looking, "blocker", Rules(), args.games // 2
    print(f"A move takes {move_times(alone)}; with the look-ahead {move_times(looking)}", flush=True)
    for name in args.rows or rows:
        player, rival, rules, games = rows[name]
        won = play_match(player, sb3_lab.labyrinth_player(rival), games, FRESH_SEED, rules).won
        low, high = compute_wilson_interval(won.sum(), won.size)
        print(f"{name}: {won.mean():.1%} ({low:.1%} to {high:.1%}) of {won.size} games", flush=True)


def move_times(player: Any, moves: int = 60) -> str:
    table, times = Table(seed=FRESH_SEED), []
    table.play(table.choice_of(player))  # loads the kernels
    for _ in range(moves):
        began = time.process_time()
        table.play(table.choice_of(player))
        times.append(1000 * (time.process_time() - began))
        if table.winner is not None:
            table.deal()
    return f"{statistics.median(times):.2f} ms of CPU (at most {max(times):.2f})"


def main() -> None:
    parts = {"presets": presets, "equal-time": equal_time, "shipped": shipped}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("rows", nargs="*", help="default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--games", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--agent", default="Labyrinth-v0")
    args = parser.parse_args()
    torch.set_num_threads(1)
    parts[args.part](args)


if __name__ == "__main__":
    main()
