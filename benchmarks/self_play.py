"""The figures in docs/explanation/scores.md: ``python -m benchmarks.self_play tic-tac-toe|connect-four [SEED ...]``."""

import argparse
import time
from typing import Any

import numpy as np
import pettingzoo

import sb3_lab
from benchmarks import minimax
from sb3_lab.common.multiagent.game import Game
from sb3_lab.runs.training.setup import use_torch_threads

GAMES, JUDGE_SEED = 1_000, 2_718


def lost_lines(agent: Any) -> tuple[int, int]:
    """How many lines of play beat the agent at tic-tac-toe, from either seat, and how many there are."""
    game, results = Game(pettingzoo.make("aec", "classic/tictactoe-v3")), []
    lines: list[tuple[int, list[int]]] = [(0, []), (1, [])]
    for seat, moves in lines:
        game.replay(0, moves)
        if game.turn is None:
            results.append(game.returns[seat])
        elif game.turn.seat == seat:
            lines.append((seat, [*moves, int(agent.predict(game.turn.observation, deterministic=True)[0])]))
        else:
            lines += [(seat, [*moves, action]) for action in game.legal_actions().tolist()]
    return sum(result < 0 for result in results), len(results)


def judge_tic_tac_toe(agent: Any) -> str:
    return "{} of {} lines lost".format(*lost_lines(agent))


def judge_connect_four(agent: Any) -> str:
    def against(depth: int) -> str:
        results = minimax.play(lambda seen: agent.predict(seen, deterministic=True)[0], depth, GAMES, JUDGE_SEED)
        return f"depth {depth}: won {np.mean(results > 0):.1%}, lost {np.mean(results < 0):.1%}"

    return "; ".join(map(against, (4, 6)))


JUDGES = {
    "tic-tac-toe": ("classic/tictactoe-v3", judge_tic_tac_toe),
    "connect-four": ("classic/connect_four-v3", judge_connect_four),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("game", choices=JUDGES)
    parser.add_argument("seeds", nargs="*", type=int, default=[1, 2, 3])
    parser.add_argument("-f", "--log-folder", help="keep the runs there")
    parser.add_argument("-n", "--n-timesteps", type=int, help="default: the preset's")
    args = parser.parse_args()
    env, judge = JUDGES[args.game]
    for seed in args.seeds:
        began = time.process_time()
        params = {"seed": seed} | ({"n_timesteps": args.n_timesteps} if args.n_timesteps else {})
        outcome = sb3_lab.train_run(sb3_lab.preset("self-play", env, params=params), log_folder=args.log_folder)
        seconds, rating = time.process_time() - began, outcome.evaluations[-1].measure
        with use_torch_threads(1):
            print(f"seed {seed}: {seconds:.0f} s of CPU; {judge(outcome.agent)}; {rating}", flush=True)


if __name__ == "__main__":
    main()
