"""Runs whose steps are costly, whose instances are scarce, or whose time is limited."""

import functools
import json
import re
import weakref
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from pettingzoo import ParallelEnv

import sb3_lab
from sb3_lab.common.envs import step_counts
from sb3_lab.common.multiagent import team_env
from sb3_lab.config.saved import read_config
from sb3_lab.errors import UserError
from sb3_lab.runs.evaluation.budget import EvaluationBudget
from sb3_lab.runs.evaluation.evaluations import Evaluation
from sb3_lab.runs.evaluation.reference import score_within_budget
from sb3_lab.runs.evaluation.scoring import score
from sb3_lab.runs.factory import instances
from sb3_lab.runs.reporting.verdict import diagnose
from sb3_lab.runs.training import files, planning, run_callback
from tests.runs.commands import command, latest_run, train, weights

pytestmark = pytest.mark.usefixtures("no_curve")
SMALL = {"policy_kwargs.net_arch": [8], "batch_size": 8, "compile": False, "seed": 0}
DQN = SMALL | {"train_freq": 50, "gradient_steps": 1}
FLAGS = f"--env {__name__}:Plant --seed 0 -params policy_kwargs.net_arch:[8] compile:false"
FLAGS += " vec_env:dummy train_freq:50 gradient_steps:1"
TRUST = f"--trust {__name__}"


class Plant(gym.Env):
    """Records its use in ``usage``. Each step advances a simulated clock by ``usage.step_seconds``."""

    observation_space, action_space = gym.spaces.Box(0, np.inf, (1,)), gym.spaces.Discrete(2)
    usage = None

    def __init__(self, length=10, site="main"):
        if self.usage.open_count == self.usage.licence_count:
            raise ConnectionError("No licence is free.")
        self.usage.open_count += 1
        self.usage.constructor_count += 1
        self.length, self.position = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.usage.interrupted_count += 0 < self.position < self.length
        self.position = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.usage.step_count += 1
        self.usage.clock += self.usage.step_seconds
        if self.usage.should_fail(self.usage.step_count):
            raise ArithmeticError("The solver did not converge.")
        self.position += 1
        self.usage.actions.append(int(action))
        return np.float32([self.position]), 1.0 + action, self.position == self.length, False, {}

    def close(self):
        self.usage.open_count -= 1


def control_plant(observation):
    return 1


@pytest.fixture(autouse=True)
def usage(monkeypatch):
    usage = SimpleNamespace(step_count=0, open_count=0, constructor_count=0, interrupted_count=0, actions=[])
    vars(usage).update(licence_count=None, clock=1.0, step_seconds=0.0, should_fail=lambda step: False)
    monkeypatch.setattr(Plant, "usage", usage)
    monkeypatch.setattr(instances, "_open_instances", weakref.WeakSet())  # earlier tests' may await garbage collection
    clock = SimpleNamespace(perf_counter=lambda: usage.clock, process_time=lambda: usage.clock)
    for module in (planning, team_env):
        monkeypatch.setattr(module, "time", clock)
    return usage


def read_env_steps(run):
    return json.loads(run.record.read_text())["env_steps"]


def read_settings(run):
    return read_config(run.config, [__name__])


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--env-kwargs length:-1",
        "--env-kwargs length:-1 max_episode_steps:25 --max-env-instances 1",
        f"--reference {__name__}:control_plant",
        "--env-kwargs length:-1 max_episode_steps:5000",
    ],
)
@pytest.mark.filterwarnings("ignore:Evaluation cuts off")
def test_costly_steps_add_at_most_a_fifth_and_are_all_counted(flags, usage, capsys):
    usage.step_seconds = 0.05
    run = train(f"{FLAGS} -n 1000 {flags}")
    counts, output = read_env_steps(run), capsys.readouterr().out
    assert counts["training"] == 1000 and counts["evaluation"] > 0
    assert sum(counts.values()) == usage.step_count <= 1190  # the rest is for an export
    assert f"Environment steps: {usage.step_count:,} (1,000 training" in output
    assert "A step takes 50 ms. Expected duration: 60 s" in output


def make_four_plants():
    return gym.vector.SyncVectorEnv([functools.partial(Plant, length=-1)] * 4, autoreset_mode="SameStep")


class PlantTeam(ParallelEnv):
    """Each of four seats steps a `Plant` that never terminates."""

    metadata, possible_agents = {"name": "plants"}, [0, 1, 2, 3]

    def __init__(self):
        self.plants = [Plant(length=-1) for _ in self.possible_agents]

    def observation_space(self, agent):
        return Plant.observation_space

    def action_space(self, agent):
        return Plant.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return tuple(dict(enumerate(column)) for column in zip(*(plant.reset() for plant in self.plants), strict=True))

    def step(self, actions):
        results = [plant.step(actions[seat]) for seat, plant in enumerate(self.plants)]
        return tuple(dict(enumerate(column)) for column in zip(*results, strict=True))


@pytest.mark.parametrize("flags", ["", f"--reference {__name__}:control_plant"])
@pytest.mark.parametrize("entry_point", ["make_four_plants", "PlantTeam"])
@pytest.mark.filterwarnings("ignore:Evaluation cuts off")
def test_a_fixed_batch_and_a_team_add_at_most_a_fifth(entry_point, flags, usage):
    usage.step_seconds = 0.05
    params = "policy_kwargs.net_arch:[8] compile:false batch_size:32 vec_env:dummy"
    run = train(f"--algo ppo --env {__name__}:{entry_point} --seed 0 -n 1000 {flags} -params {params}")
    assert read_env_steps(run)["evaluation"] > 0
    probe_steps = 3 * 4 * (entry_point == "PlantTeam")  # `preset` takes these before the run counts any
    assert sum(read_env_steps(run).values()) + probe_steps == usage.step_count <= 1200


@pytest.mark.parametrize("log_folder", [None, "logs"])
def test_the_verdict_of_train_run_uses_the_rest_of_the_budget(usage, log_folder):
    usage.step_seconds = 0.05
    params = DQN | {"n_timesteps": 1_000, "n_envs": 1}
    config = sb3_lab.preset(env=Plant, params=params, env_kwargs={"max_episode_steps": 10})
    outcome = sb3_lab.train_run(config, reference=control_plant, workers=1, log_folder=log_folder)
    assert outcome.verdict.final.lengths.sum() == outcome.env_steps["final_score"] > 0
    assert sum(outcome.env_steps.values()) == usage.step_count <= 1_200
    if log_folder:
        assert json.loads((outcome.folder / "run.json").read_text())["env_steps"] == outcome.env_steps


def test_two_random_episodes_suffice_to_show_a_large_gain():
    final, random = (Evaluation(np.array(returns), np.ones(2)) for returns in ([-4.0, -6.0], [-230.0, -370.0]))
    assert diagnose(None, None, [final], random, None, np.zeros(0)).learned


def test_cheap_steps_keep_the_full_final_score():
    run = train(f"{FLAGS} -n 100 --eval-freq 100")
    assert read_env_steps(run)["final_score"] == 100 * 10
    assert read_settings(run).step_seconds == 0


def test_explicit_evaluation_settings_win_over_the_budget(usage):
    usage.step_seconds = 0.05
    counts = read_env_steps(train(f"{FLAGS} -n 100 --eval-freq 50 --eval-episodes 10"))
    assert (counts["evaluation"], counts["final_score"]) == (200, 100)


def test_a_slow_step_shortens_the_default_and_raises_its_update_rate(usage):
    cheap = planning.plan_run(sb3_lab.preset(env=Plant), None)
    usage.step_seconds = 0.03
    costly = planning.plan_run(sb3_lab.preset(env=Plant), None)
    assert (cheap.n_timesteps, costly.n_timesteps, costly.step_seconds) == (300_000, 20_000, 0.03)
    assert [config.gradient_steps / config.train_freq / config.n_envs for config in (cheap, costly)] == [0.25, 1]


def test_the_saved_config_repeats_a_run_on_a_faster_machine(usage):
    usage.step_seconds = 0.05
    run = train(f"{FLAGS} -n 1000 --max-env-instances 1 --verbose 0")
    usage.step_seconds = 0.0
    repeated = train(f"-conf {run.config} --verbose 0")
    assert read_settings(repeated) == read_settings(run)
    np.testing.assert_array_equal(weights(repeated), weights(run))


def test_max_time_chooses_a_length_that_fits(usage, monkeypatch):
    usage.step_seconds = 0.1
    timer = SimpleNamespace(collection_seconds=0.0, update_seconds=8.0, step_count=100)
    monkeypatch.setattr(planning, "_time_learner", lambda *arguments: timer)
    config = planning.plan_run(sb3_lab.preset(env=Plant, params=DQN | {"n_envs": 1, "max_time": "10m"}), 601.9)
    seconds_per_step = 0.1 * 1.2 + 0.08
    assert config.n_timesteps == pytest.approx(0.85 * 600 / seconds_per_step, rel=0.02)
    assert (config.learning_starts, config.max_time) == (config.n_timesteps // 10, None)


def test_max_time_includes_demonstrations_pretraining_and_offline_updates(usage, monkeypatch, tmp_path):
    usage.step_seconds, planned_seconds = 0.1, 0.85 * 600
    timer = SimpleNamespace(collection_seconds=0.0, update_seconds=0.8, step_count=10)
    monkeypatch.setattr(planning, "_time_learner", lambda *arguments: timer)
    params = SMALL | {"train_freq": 1, "gradient_steps": 1, "n_envs": 1}
    logged = {"demonstrations": 15, "reference": control_plant, "env_kwargs.max_episode_steps": 100}
    config = planning.plan_run(sb3_lab.preset(env=Plant, params=params | logged), 601.9)
    assert config.pretrain_updates * 0.08 == pytest.approx(0.4 * planned_seconds, rel=0.01)
    assert 1_500 * 0.1 + config.n_timesteps * (0.12 + 0.08) == pytest.approx(0.6 * planned_seconds, rel=0.01)
    np.savez(tmp_path / "log.npz", obs=np.eye(3), action=[0, 1, 0], reward=[0, 1, 2])
    offline = sb3_lab.preset(params=params | {"dataset": tmp_path / "log.npz", "offline": True})
    update_count = planning.plan_run(offline, usage.clock + 600).n_timesteps
    assert update_count * 0.08 == pytest.approx(0.7 * planned_seconds, rel=0.01)


@pytest.mark.parametrize(("algo", "params"), [("dqn", DQN), ("ppo", SMALL | {"n_steps": 16, "n_epochs": 1})])
def test_timing_the_learner_takes_no_step(algo, params, usage, monkeypatch):
    ticks = iter(range(1_000))
    monkeypatch.setattr(planning.time, "perf_counter", lambda: next(ticks))
    config = sb3_lab.preset(algo, Plant, params=params | {"n_envs": 1})
    timer = planning._time_learner(config, is_dry_run=True, duration=4)
    assert (timer.collection_seconds, timer.update_seconds, timer.step_count) == (2, 2, 100 if algo == "dqn" else 32)
    assert usage.step_count == usage.open_count == 0


def test_overlapped_updates_are_timed_as_updates(usage, monkeypatch):
    monkeypatch.setattr(sb3_lab.DQN, "_run_updates", lambda *arguments: setattr(usage, "clock", usage.clock + 1))
    config = sb3_lab.preset("dqn", Plant, params=DQN | {"n_envs": 1, "overlap": True})
    timer = planning._time_learner(config, is_dry_run=True, duration=2)
    assert (timer.collection_seconds, timer.update_seconds) == (0, 2)


def test_a_run_that_reaches_its_deadline_finishes_and_can_be_resumed(monkeypatch):
    run = train(f"{FLAGS} -n 100 --eval-freq 0")
    monkeypatch.setattr(run_callback, "FINISH_SECONDS", 3_600)
    assert command(f"train --resume {run} -n 200 --max-time 1h {TRUST}") == 0
    assert sb3_lab.load(run).num_timesteps == 100
    assert command(f"train --resume {run} {TRUST}") == 0
    assert sb3_lab.load(run).num_timesteps == 200


@pytest.mark.parametrize(("deadline", "expected_lengths"), [(26.5, [10, 10]), (3.5, None)])
def test_the_deadline_interrupts_an_episode_of_the_final_score(deadline, expected_lengths, usage, monkeypatch):
    config = sb3_lab.preset(env=Plant, params=DQN | {"max_overhead": 0.2, "workers": 1})
    agent, usage.step_seconds = sb3_lab.build(config), 1.0
    monkeypatch.setattr(step_counts, "time", planning.time)
    scores = score_within_budget(agent, EvaluationBudget.from_config(config), 0, 10**6, deadline)
    assert (scores and scores[0].lengths.tolist()) == expected_lengths
    assert usage.clock == deadline + 0.5


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("1h30m", 5_400), ("0.5d", 43_200), (12, 12)])
def test_durations(text, seconds):
    assert sb3_lab.preset(env=Plant, params={"max_time": text}).max_time == seconds


@pytest.mark.parametrize("params", [{"max_time": "soon"}, {"max_time": "0s"}, {"n_envs": 2, "max_env_instances": 1}])
def test_bad_limits_are_refused(params):
    with pytest.raises(UserError, match=re.escape(next(iter(params)))):
        sb3_lab.preset(env=Plant, params=params)


def test_every_command_runs_with_one_instance(usage, capsys):
    usage.licence_count = 1
    assert command(f"train {FLAGS} -n 100") == 2
    assert "No licence is free.). If only 1 can be open at once, add --max-env-instances 1." in capsys.readouterr().err
    assert usage.open_count == 0
    limit = "--eval-episodes 2 --max-env-instances 1"
    flags = f"{FLAGS} distributional:false layer_norm:false dueling:false -n 100 --eval-freq 50 {limit}"
    run = train(f"{flags} --eval-env-kwargs site:other --reference {__name__}:control_plant")
    assert command(f"evaluate {run} {TRUST}") == 0
    assert command(f"export {run} agent.zip {TRUST}") == 0
    assert command(f"train --resume {run} -n 150 {TRUST}") == 0
    assert command(f"compare {FLAGS} -n 50 {limit} --eval-freq 50 --seeds 2 --verbose 0") == 0
    assert usage.open_count == 0


@pytest.mark.parametrize(
    ("algo", "params"), [("dqn", DQN), ("ppo", SMALL | {"n_steps": 25, "batch_size": 25, "n_epochs": 1})]
)
def test_evaluation_borrows_the_instance_between_episodes(algo, params, usage):
    limits = {"n_timesteps": 100, "max_env_instances": 1, "step_seconds": 0, "eval_episodes": 1}
    config = sb3_lab.preset(algo, Plant, params=params | limits, env_kwargs={"length": 7})
    plain = sb3_lab.train_run(config.changed(eval_freq=0))
    constructor_counts = []
    outcome = sb3_lab.train_run(
        config.changed(eval_freq=30), on_evaluation=lambda _: constructor_counts.append(usage.constructor_count)
    )
    assert [evaluation.timesteps for evaluation in outcome.evaluations] == [35, 63, 91, 100]
    assert len(set(constructor_counts)) == 1
    assert usage.interrupted_count == 1  # by the end of training
    np.testing.assert_array_equal(*(run.agent.policy.parameters_to_vector() for run in (outcome, plain)))


def test_tuning_runs_with_one_instance(usage):
    usage.licence_count = 1
    flags = "-n 50 --eval-freq 50 --eval-episodes 1 --n-trials 1 --finalists 0 --max-env-instances 1"
    assert command(f"tune {FLAGS} {flags}") == 0
    assert usage.step_count >= 60 and usage.open_count == 0


def test_a_tuned_preset_keeps_its_rollout_size_with_fewer_instances():
    config = sb3_lab.preset("ppo", "CartPole-v1", params={"max_env_instances": 2})
    assert (config.n_envs, config.n_steps) == (2, 16 * 64 // 2)


def test_an_occasional_exception_truncates_the_episode_and_stores_no_transition(usage, capsys):
    usage.should_fail = lambda step: step in (24, 68)
    run = train(f"{FLAGS} n_envs:1 step_seconds:0 -n 100 --eval-freq 0")
    output = capsys.readouterr()
    assert output.err.count("raised ArithmeticError: The solver did not converge.") == 2
    assert "2 of them raised an exception" in output.out
    assert usage.open_count == usage.interrupted_count == 0
    agent = sb3_lab.load(run)
    agent.load_replay_buffer(run.replay_buffer)
    assert agent.replay_buffer.size() == 98
    assert agent.replay_buffer.rewards[:98].min() >= 1


def test_evaluation_replays_an_episode_that_failed(usage):
    config = sb3_lab.preset(env=Plant, params=DQN)
    usage.should_fail = lambda step: step == 7
    assert score(sb3_lab.build(config), config, 3).lengths.tolist() == [10, 10, 10]


def test_a_persistent_exception_stops_the_run_with_a_checkpoint(usage):
    usage.should_fail = lambda step: step > 60
    with pytest.raises(ArithmeticError) as raised:
        train(f"{FLAGS} n_envs:1 -n 200 --eval-freq 0")
    assert "--resume" in raised.value.__notes__[0]
    assert latest_run().checkpoint.exists()


@pytest.mark.parametrize(("step_seconds", "max_bytes", "expected"), [(0, 10**6, 200), (0.05, 0, 200), (0, 0, 250)])
def test_an_extension_refills_only_a_large_cheap_buffer(step_seconds, max_bytes, expected, usage, monkeypatch):
    usage.step_seconds = step_seconds
    monkeypatch.setattr(files, "MAX_CHEAP_BUFFER_BYTES", max_bytes)
    run = train(f"{FLAGS} n_envs:1 learning_starts:90 -n 100 --eval-freq 0")
    first_count = usage.step_count
    assert command(f"train --resume {run} -n 300 {TRUST}") == 0
    assert usage.step_count - first_count == expected
    assert sum(read_env_steps(run).values()) == usage.step_count


def test_a_warm_start_on_the_same_task_keeps_the_entropy_coefficient_and_reward_scale():
    params = SMALL | {"n_envs": 1, "n_timesteps": 30, "learning_starts": 20, "eval_freq": 0, "gradient_steps": 1}
    config = sb3_lab.preset("sac", "Pendulum-v1", "default", params=params)
    source = sb3_lab.train_run(config, log_folder="logs")
    agent = sb3_lab.train_run(config.changed(n_timesteps=5), warm_start=source.folder).agent
    assert agent.log_ent_coef == source.agent.log_ent_coef != sb3_lab.build(config).log_ent_coef
    assert agent._return_statistics["totals"][0, 0] == 30 + 5  # the count of returns


@pytest.mark.parametrize("layers", [None, "q_net"])
def test_a_restarted_warm_start_repeats_its_warm_up(layers, usage):
    params = {"n_timesteps": 50, "learning_starts": 50, "eval_freq": 0, "step_seconds": 0, "n_envs": 1}
    config = sb3_lab.preset(env=Plant, params=DQN | params)
    sb3_lab.build(config).save("source.zip")
    run = sb3_lab.train_run(config, log_folder="logs", warm_start="source.zip", layers=layers).folder
    record = run / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"finish": None}))
    assert sb3_lab.resume_run(run, trust=[__name__]).agent.is_pretrained == (layers is None)
    assert usage.actions[:50] == usage.actions[50:]


@pytest.mark.parametrize("algo", ["dqn", "qrdqn"])
def test_a_warm_start_acts_with_its_policy_from_the_first_step(algo, usage):
    params = {"n_timesteps": 100, "learning_starts": 100, "eval_freq": 0, "step_seconds": 0, "seed": 0}
    config = sb3_lab.preset(
        algo, Plant, params=params | {"policy_kwargs.net_arch": [8], "n_envs": 1, "normalize": False}
    )
    (source := sb3_lab.build(config)).save("source.zip")
    sb3_lab.train_run(config.changed(seed=1), warm_start="source.zip")
    greedy = source.predict(np.arange(100, dtype=np.float32)[:, None] % 10, deterministic=True)[0]
    assert np.mean(usage.actions[:100] == greedy) > 0.8
