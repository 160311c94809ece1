"""``.onnx`` and ``.pt2`` files give ``predict``'s actions on observations that they were not checked on."""

import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import sb3_lab
from sb3_lab.errors import UserError
from tests.exporting.tasks import FORCES, fresh_inputs, settings_for, task, trained
from tests.runs.commands import command

RAINBOW = {"dueling": True, "noisy": True, "distributional": True}
CASES = [
    ("dqn", "masked", spaces.MultiDiscrete([2, 3], start=[1, 5]), RAINBOW, ".onnx"),
    ("dqn", "dict with mask", None, {}, ".pt2"),
    ("qrdqn", "discrete", None, {}, ".pt2"),
    ("ddpg", "image", None, {}, ".pt2"),
    ("td3", "dict with image", None, {}, ".onnx"),
    ("sac", "dict", None, {"use_sde": True}, ".onnx"),
    ("ppo", "vector", FORCES, {}, ".onnx"),
    ("ppo", "vector", spaces.MultiBinary(3), {}, ".pt2"),
    ("maskable-ppo", "masked", spaces.MultiDiscrete([2, 3]), {}, ".onnx"),
]


def run(file, *inputs):
    if file.suffix == ".pt2":
        return torch.export.load(file).module()(*map(torch.as_tensor, inputs)).numpy()
    session = pytest.importorskip("onnxruntime").InferenceSession(file)
    return session.run(["action"], {each.name: rows for each, rows in zip(session.get_inputs(), inputs, strict=True)})[
        0
    ]


def graph_inputs(algo, env, observations, keywords):
    if isinstance(observations, dict):
        return list(observations.values())
    masks = keywords.get("action_masks")
    if algo == "dqn" and masks is not None and isinstance(env.action_space, spaces.MultiDiscrete):
        masks = (masks[:, :2, None] & masks[:, None, 2:]).reshape(len(masks), -1)
    return [observations] if masks is None else [observations, masks]


@pytest.mark.parametrize(("algo", "kind", "actions", "settings", "suffix"), CASES, ids=lambda each: str(each)[:16])
def test_a_graph_gives_the_actions_of_predict(algo, kind, actions, settings, suffix, tmp_path, capsys):
    if suffix == ".onnx":
        pytest.importorskip("onnxruntime")
    agent, env = trained(algo, kind, actions, **settings), task(algo, kind, actions)
    file = sb3_lab.export_agent(agent, tmp_path / f"agent{suffix}")
    observations, keywords = fresh_inputs(env, 1000)
    expected = agent.predict(observations, deterministic=True, **keywords)[0]
    inputs = graph_inputs(algo, env, observations, keywords)
    result = run(file, *inputs)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-3 if expected.dtype.kind == "f" else 0)
    assert result.dtype == expected.dtype
    assert len(np.unique(expected, axis=0)) > 1

    first = {key: rows[0] for key, rows in observations.items()} if isinstance(observations, dict) else observations[0]
    variables = {"observation": first, "action_mask": inputs[-1][0]}
    exec(capsys.readouterr().out.partition("\n\n")[2], variables)
    np.testing.assert_allclose(variables["action"], expected[0], rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("game", ["FlappyBird-v0", "Reacher-v0"])
def test_the_command_exports_a_shipped_agent(game, tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert command(f"export {game} {tmp_path}/Agent.ONNX") == 0
    output = capsys.readouterr().out
    assert output.index("Checking it against predict") < output.index("of 1,000 observations from the environment")
    agent, env, file = sb3_lab.pretrained(game), sb3_lab.make_vec_env(game, 50, seed=7), tmp_path / "Agent.ONNX"
    session, seen = onnxruntime.InferenceSession(file), env.reset()
    assert [(each.name, each.shape[0]) for each in session.get_inputs()] == [("observation", "batch")]
    for _ in range(20):
        actions = session.run(["action"], {"observation": seen})[0]
        np.testing.assert_allclose(actions, agent.predict(seen, deterministic=True)[0], atol=1e-4)
        seen = env.step(actions)[0]
    assert not any(word in file.read_bytes() for word in (b"site-packages", b"critic", b"_target"))


def test_maskable_ppo_is_played_with_a_mask_for_each_factor():
    actions = spaces.MultiDiscrete([2, 3])
    agent, env = trained("maskable-ppo", "masked", actions), task("maskable-ppo", "masked", actions)
    step, legal = env.step, []
    env.step = lambda action: legal.append(env.action_masks()[[action[0], 2 + action[1]]].all()) or step(action)
    sb3_lab.evaluate_policy(agent, env, 3, warn=False)
    assert set(legal) == {True}


def test_a_saved_model_remembers_how_its_environment_lays_out_images(tmp_path):
    agent = trained("ppo", "image")
    agent.save(tmp_path / "model", for_playing=True)
    file = sb3_lab.export_agent(tmp_path / "model", tmp_path / "agent.pt2", verbose=0)
    images, _ = fresh_inputs(task("ppo", "image"), 20)
    assert run(file, images).tolist() == agent.predict(images, deterministic=True)[0].tolist()
    assert torch.export.load(file).graph_signature.user_inputs == ("observation",)


def test_the_statistics_of_a_users_vec_normalize_go_into_the_export_of_its_file(tmp_path, capsys):
    env = VecNormalize(DummyVecEnv([lambda: task("ddpg", "vector")]))
    agent = sb3_lab.DDPG(env=env, **settings_for("ddpg", "vector")).learn(32)
    agent.save(tmp_path / "model")
    raw, _ = fresh_inputs(task("ddpg", "vector"), 20)
    expected = agent.predict(env.normalize_obs(raw))[0]
    np.testing.assert_allclose(
        run(sb3_lab.export_agent(tmp_path / "model", tmp_path / "a.pt2"), raw), expected, atol=1e-3
    )
    live = sb3_lab.export_agent(agent, tmp_path / "b.pt2")
    np.testing.assert_allclose(run(live, env.normalize_obs(raw).astype(float)), expected, atol=1e-3)
    assert capsys.readouterr().out.count("takes what your VecNormalize gives") == 1


@pytest.mark.parametrize("suffix", [".pt2", ".zip"])
def test_exporting_leaves_no_trace_on_training(suffix, tmp_path):
    weights = []
    for exports in (True, False):
        agent = trained("sac", "vector")
        if exports:
            sb3_lab.export_agent(agent, tmp_path / f"agent{suffix}", verbose=0)
        weights.append(copy.deepcopy(agent.learn(8, reset_num_timesteps=False).policy.state_dict()))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


class Counting(FlattenExtractor):
    def forward(self, observations):
        return observations.reshape(len(observations), -1)


def test_a_network_that_asks_for_the_length_of_its_batch_takes_any(tmp_path):
    agent = trained("dqn", "vector", policy_kwargs={"features_extractor_class": Counting})
    observations, _ = fresh_inputs(task("dqn", "vector"), 7)
    file = sb3_lab.export_agent(agent, tmp_path / "agent.pt2", verbose=0)
    assert run(file, observations).tolist() == agent.predict(observations, deterministic=True)[0].tolist()
    assert "len" not in globals()


class Branching(FlattenExtractor):
    def forward(self, observations):
        return observations if observations.sum() > 0 else -observations


def test_a_file_that_would_act_otherwise_is_not_written(tmp_path):
    file = tmp_path / "agent.pt2"
    file.write_text("earlier")
    agent = trained("ppo", "vector")
    agent.predict = lambda observations, deterministic: (np.full(len(observations), 3), None)
    with pytest.raises(UserError, match="Nothing was written: the export differs from predict"):
        sb3_lab.export_agent(agent, file)
    with pytest.raises(UserError, match="cannot record it as one graph"):
        sb3_lab.export_agent(trained("ppo", "vector", policy_kwargs={"features_extractor_class": Branching}), file)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("Labyrinth-v0 out.pt2", "LabyrinthPassagePolicy computes its features outside torch"),
        ("FlappyBird-v0 out.h5", "ends in .onnx, .pt2, .zip"),
        ("random.zip out.pt2", "RandomAgent has no network"),
        ("FlappyBird-v0 random.zip", "an export cannot replace"),
        ("absent out.pt2", "absent does not exist"),
        ("Reacher-v0 out.zip", "cannot express the policy ReacherPolicy"),
    ],
)
def test_the_command_refuses_in_one_line(arguments, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sb3_lab.RandomAgent("MlpPolicy", "CartPole-v1").save("random")
    assert command(f"export {arguments}") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert [each.name for each in tmp_path.iterdir()] == ["random.zip"]
