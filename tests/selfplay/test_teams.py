"""One shared policy in every seat of a PettingZoo ParallelEnv."""

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import sb3_lab
from sb3_lab.common.envs.idle_steps import IDLE_KEY
from sb3_lab.config.imports import list_required_modules
from sb3_lab.runs.evaluation.scoring import score
from sb3_lab.runs.factory.env_stack import make_env
from tests.runs.commands import command, read_monitor_rows, train, weights

pettingzoo = pytest.importorskip("pettingzoo")
from pettingzoo.utils.conversions import parallel_wrapper_fn  # noqa: E402

from tests.selfplay import team_games  # noqa: E402
from tests.selfplay.team_games import AntiCoordination, Shifts, make_aec_game  # noqa: E402

MODULE = "tests.selfplay.team_games"
SHIFTS_RETURN = (4 * 1 + 2 * 2 + 1 * 3) / 3
SMALL_PPO = "compile:false n_envs:2 n_steps:5 batch_size:30 n_epochs:1 learning_rate:1e-3"


def test_rows_follow_seats_that_leave_and_appear():
    venv = sb3_lab.make_vec_env(Shifts, 1, seed=0)
    assert venv.reset()[:, 0].tolist() == [0, 1, 0]
    steps = [venv.step(np.argmax(venv.env_method("action_masks"), axis=1)) for _ in range(4)]
    observations, rewards, dones, infos = zip(*steps, strict=True)
    assert np.array(observations)[:, :, 0].tolist() == [[0, 1, 0], [0, 0, 0], [0, 0, 2], [0, 1, 0]]
    assert np.array(rewards).tolist() == [[1, 2, 0], [1, 2, 0], [1, 0, 0], [1, 0, 3]]
    assert np.array(dones).tolist() == [[0, 0, 1], [0, 1, 1], [0, 1, 1], [1, 1, 1]]
    assert [[IDLE_KEY in info for info in row] for row in infos] == [[0, 0, 1], [0, 0, 1], [0, 1, 1], [0, 1, 0]]
    assert (infos[1][1]["TimeLimit.truncated"], infos[3][2]["TimeLimit.truncated"]) == (False, True)
    assert infos[3][2]["terminal_observation"][:2].tolist() == [2, 4]
    assert ["episode" in info for row in infos for info in row] == [False] * 9 + [True] * 3
    assert infos[3][1]["episode"]["r"] == pytest.approx(SHIFTS_RETURN)


def test_failed_step_truncates_every_seat_without_reward():
    venv = make_env(sb3_lab.preset("random", Shifts), 1, seed=0, training=False)
    venv.reset()
    venv.step(np.array([1, 0, 0]))
    _, rewards, dones, infos = venv.step(np.array([1, 0, 0]))  # illegal, so the game raises
    assert (rewards.tolist(), dones.tolist()) == ([0, 0, 0], [True] * 3)
    assert [(info["TimeLimit.truncated"], IDLE_KEY in info) for info in infos] == [(1, 0), (1, 0), (1, 1)]


def test_constructor_takes_a_parallel_env_and_stores_no_idle_step():
    agent = sb3_lab.DQN("MlpPolicy", Shifts(), learning_starts=1_000, compile=False, seed=0).learn(48)
    batch = agent.replay_buffer.sample(200)
    assert (batch.rewards[:, 0] == batch.observations[:, 0] + 1).all()
    assert (batch.next_observations[:, 1] == batch.observations[:, 1] + 1).all()
    assert sb3_lab.evaluate_policy(agent, Shifts(), 6) == pytest.approx((SHIFTS_RETURN, 0), abs=1e-5)


def test_constructor_and_preset_take_a_registry_id(monkeypatch):
    monkeypatch.setitem(pettingzoo.parallel_registry, "shifts-v0", pettingzoo.EnvSpec("shifts-v0", Shifts))
    assert sb3_lab.PPO("MlpPolicy", "shifts-v0", compile=False).n_envs == 3
    config = sb3_lab.preset(env="shifts-v0", params={"n_envs": 2, "n_timesteps": 1_000})
    assert (config.algo, config.shared_policy, config.seat_index) == ("maskable-ppo", True, False)
    assert (config.n_envs, config.n_steps) == (2, 40)


def test_converted_game_is_a_team_unless_competitive_or_stored_as_turn_based():
    assert sb3_lab.preset(env=make_aec_game).algo == "ppo"
    assert sb3_lab.preset(env=make_aec_game, env_kwargs={"is_duel": True}).algo == "self-play"
    assert sb3_lab.build(sb3_lab.preset("self-play", AntiCoordination, params={"n_envs": 1})).env.n_seats == 2
    stored = sb3_lab.preset("random", make_aec_game).pinned().changed(shared_policy=None, seat_index="auto")
    assert sb3_lab.build(stored).env.has_attr("make_game")


@pytest.mark.parametrize(("seat_index", "expected"), [("auto", 1), (False, 0)])
def test_seat_index_breaks_symmetry(seat_index, expected):
    params = {"n_timesteps": 2_000, "eval_freq": 0, "seed": 0, "compile": False, "n_envs": 8, "seat_index": seat_index}
    config = sb3_lab.preset(env=make_aec_game, params=params | {"n_timesteps": 2_000 if expected else 16})
    evaluation = score(sb3_lab.train_run(config).agent, config, episodes=5)
    assert evaluation.returns.tolist() == [expected] * 5
    assert evaluation.measure is None


def test_unequal_spaces_are_padded():
    game = AntiCoordination(
        False, [spaces.Box(1, 2, (1,)), spaces.Box(3, 4, (2,))], [spaces.Discrete(2, start=5), spaces.Discrete(3)]
    )
    venv = sb3_lab.make_vec_env(lambda: game)
    assert np.floor(venv.reset()).tolist() == [[1, 0, 1, 0], [3, 3, 0, 1]]
    assert np.array(venv.env_method("action_masks")).tolist() == [[1, 1, 0], [1, 1, 1]]
    venv.step(np.array([1, 2]))
    assert game.last_actions == {"left": 6, "right": 2}

    game = AntiCoordination(action_spaces=[spaces.Box(0, 10, (1,)), spaces.Box(-4, 4, (2,))])
    (venv := sb3_lab.make_vec_env(lambda: game)).reset()
    venv.step(np.float32([[0.5, 1], [-1, 0.25]]))
    assert [action.tolist() for action in game.last_actions.values()] == [[7.5], [-4, 1]]


@pytest.mark.parametrize(
    "space", [spaces.Discrete(3), spaces.Box(0, 1, (2, 2)), spaces.Dict(outer=spaces.Dict(inner=spaces.Box(0, 1)))]
)
def test_seat_index_fits_any_observation_space(space):
    venv = sb3_lab.make_vec_env(lambda: AntiCoordination(False, [space] * 2))
    observations = venv.reset()
    one_hots = observations["seat_index"] if isinstance(observations, dict) else observations[:, -2:]
    assert one_hots.tolist() == [[1, 0], [0, 1]]


def test_unsupported_spaces_and_wrappers_are_refused():
    with pytest.raises(sb3_lab.UserError, match=r"action_space\(agent\) must be equal"):
        sb3_lab.PPO("MlpPolicy", AntiCoordination(action_spaces=[spaces.Discrete(2), spaces.Box(0, 1)]))
    with pytest.raises(sb3_lab.UserError, match="cannot use the env_wrapper NormalizeReward"):
        sb3_lab.build(sb3_lab.preset(env=Shifts, params={"env_wrapper": "gymnasium.wrappers.NormalizeReward"}))


def test_required_modules_include_the_one_that_defined_the_function(monkeypatch):
    monkeypatch.setattr(team_games, "parallel_env", parallel_wrapper_fn(make_aec_game), raising=False)
    config = sb3_lab.preset(env=f"{MODULE}:parallel_env")
    assert list_required_modules(config) == [MODULE, "pettingzoo.utils.conversions"]


def test_run_resumes_exactly_and_is_scored_and_recorded(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    flags = f"--env {MODULE}:Shifts --seed 0 --eval-freq 0 --verbose 0 --keep-checkpoint -params {SMALL_PPO}"
    whole, resumed = train(f"-n 60 {flags}"), train(f"-n 30 {flags}")
    assert command(f"train --resume {resumed} -n 60 --trust {MODULE}") == 0
    assert np.array_equal(weights(whole), weights(resumed))
    assert read_monitor_rows(whole) == read_monitor_rows(resumed)

    options = f"--episodes 3 --reference {MODULE}:ShiftsController --video game.gif --trust {MODULE}"
    assert command(f"evaluate {whole} {options}") == 0
    output = capsys.readouterr().out
    assert "mean over seats" in output
    assert output.count(f"{SHIFTS_RETURN:.2f}") >= 2
    with Image.open("game.gif") as image:
        assert image.n_frames == 5
