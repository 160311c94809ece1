import io
import json
import signal

import numpy as np
import pettingzoo
import pytest

import sb3_lab
from benchmarks.self_play import lost_lines
from sb3_lab import evaluate, play, tournament, train
from sb3_lab.algorithms.selfplay import self_play
from sb3_lab.runs.evaluation.evaluations import read_evaluations
from tests.labyrinth.agents import have_same_weights
from tests.selfplay.games import Heap, Painted, heap_of_five

TIC_TAC_TOE = "classic/tictactoe-v3"
QUICK = {"n_timesteps": 400, "eval_freq": 200, "eval_episodes": 4, "final_episodes": 4, "seed": 0, "compile": False}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("logs")
    flags = f"--env {TIC_TAC_TOE} --seed 0 --eval-freq 200000 -params eval_episodes:60 final_episodes:20"
    assert train.main([*flags.split(), "-f", str(directory)]) == 0
    return str(directory / "self-play" / "classic-tictactoe-v3_1")


def test_no_line_of_play_beats_the_default_at_tic_tac_toe(run):
    lost, lines = lost_lines(sb3_lab.load(run))
    assert lost == 0 and lines > 300


def test_a_run_is_rated_against_random_play_and_its_earlier_selves(run, capsys):
    last = read_evaluations(f"{run}/evaluations.npz")[-1]
    assert 100 < last.measure.ci95[0] < last.merit < last.measure.ci95[1] and last.mean_return > 0.6
    assert len(sb3_lab.load(run).earlier_selves()) == 3
    capsys.readouterr()
    assert evaluate.main([run, "--json", "--episodes", "40"]) == 0
    assert json.loads(capsys.readouterr().out)["rating"] > 100


def test_a_loaded_agent_takes_the_games_own_observation_and_exports(run, tmp_path):
    agent, env = sb3_lab.load(run), pettingzoo.make("aec", TIC_TAC_TOE)
    env.reset()
    for square in (0, 3, 1, 4):
        env.step(square)
    assert agent.predict(env.last()[0], deterministic=True)[0] == 2
    sb3_lab.export_agent(run, tmp_path / "agent.pt2")  # which checks the graph against `predict`
    assert evaluate.main([run, "--episodes", "2", "--video", str(tmp_path / "game.gif")]) == 0


def test_a_tournament_finds_its_game_from_the_runs(run, capsys):
    assert tournament.main(["random", run, f"{run}/best_model.zip", "--games", "60", "--json"]) == 0
    rows = {(row["player"], row["opponent"]): row for row in json.loads(capsys.readouterr().out)}
    assert len(rows) == 6 and rows[run, "random"]["win_rate"] > 0.7 and rows["random", run]["rating"] == 0
    assert tournament.main([run, "random", "--games", "10", "--opening", "0"]) == 0
    assert "Elo ratings, where random has 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("tokens", "expected_error"),
    [
        ("RUN greedy", "No player or run is called 'greedy'"),
        ("RUN random --env classic/connect_four-v3", "other spaces"),
        ("RUN random --size 5", "size"),
        ("RUN random --env CartPole-v1", "not a turn-based game"),
        ("RUN random --env classic/tictactoe-v2", "classic/tictactoe-v3"),
        ("greedy random --env-kwargs sise:5", "sise"),
    ],
)
def test_a_mistaken_tournament_gets_one_line(run, tokens, expected_error, capsys):
    assert tournament.main([run if word == "RUN" else word for word in tokens.split()]) == 2
    assert expected_error in capsys.readouterr().err


def typed(tokens, lines, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO(lines))
    assert play.main(tokens) == 0
    return capsys.readouterr().out


def test_two_people_type_a_game_and_slips_are_asked_again(monkeypatch, capsys):
    tokens = ["--env", "classic/connect_four_v3", "--seats", "human", "human"]
    out = typed(tokens, "3\n\nseven\n7\n 4 \r\n3\n4\n3\n4\n3\n", monkeypatch, capsys)
    assert out.count("is not a legal move") == 3 and "(0 to 6; q quits)" in out
    assert out.splitlines()[-6:-1] == [". . . X . . .", *[". . . X O . ."] * 3, "0 1 2 3 4 5 6"]
    assert out.splitlines()[-1].startswith("player_0 (human) wins.")


def test_a_person_plays_the_agent_and_may_leave(run, monkeypatch, capsys):
    out = typed(["--agent", run, "--seats", "agent", "human"], "", monkeypatch, capsys)
    assert out.startswith("player_1 (agent) played") and out.count("O") == 1 and out.endswith("You left the game.\n")


def test_a_secret_move_is_told_only_after_the_persons_own(monkeypatch, capsys):
    tokens = ["--env", "classic/rps-v2", "--env-kwargs", "max_cycles:1", "--seats", "random", "human"]
    out = typed(tokens, "0\n", monkeypatch, capsys)
    assert out.index("Your move") < out.index("played")


@pytest.mark.parametrize("env", [Heap, heap_of_five, Painted, "classic/rps-v2", "sb3_lab_envs.labyrinth.aec:env"])
def test_the_default_takes_a_class_or_function_and_any_observations(env):
    small = {"env_kwargs": {"size": 5, "max_turns": 3}} if "labyrinth" in str(env) else {}
    config = sb3_lab.preset("auto", env, params=QUICK | {"batch_size": 8}, **small)
    assert config.algo == "self-play" and sb3_lab.train_run(config).evaluations[-1].measure.name == "rating"


def test_any_other_algorithm_learns_one_seat_against_random_play():
    config = sb3_lab.preset("dqn", Heap, params=QUICK, env_kwargs={"seats": 3, "masks": "info"})
    assert sb3_lab.train_run(config).evaluations[-1].measure is None


def test_a_stopped_run_resumes_to_the_same_weights_and_ratings(tmp_path, monkeypatch):
    monkeypatch.setattr(self_play, "FIRST_MILESTONE", 60)
    config = sb3_lab.preset("self-play", "classic/connect_four-v3", params=QUICK | {"batch_size": 8})

    def stop(variables, _):
        if variables["self"].num_timesteps == 240:
            signal.raise_signal(signal.SIGINT)
        return True

    with pytest.raises(KeyboardInterrupt):
        sb3_lab.train_run(config, log_folder=tmp_path, callback=stop)
    resumed, uninterrupted = sb3_lab.resume_run(next(tmp_path.glob("*/*"))), sb3_lab.train_run(config)
    assert have_same_weights(resumed.agent, uninterrupted.agent) and len(resumed.agent.milestones) == 2
    np.testing.assert_array_equal(*([entry.merit for entry in run.evaluations] for run in (resumed, uninterrupted)))


@pytest.mark.parametrize(
    "setting", ["frame_stack:2", "env_wrapper:gymnasium.wrappers.FlattenObservation", "normalize:true"]
)
def test_a_wrapper_that_self_play_would_pass_by_is_refused(setting, tmp_path, capsys):
    assert train.main(["--algo", "self-play", "--env", TIC_TAC_TOE, "-f", str(tmp_path), "-params", setting]) == 2
    assert "steps its own games" in capsys.readouterr().err
