"""An export with memory plays whole episodes from single frames and its own state."""

import numpy as np
import pytest
import sb3_contrib
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

import sb3_lab
from sb3_lab import stock
from sb3_lab.storage.agent import with_safe_files
from tests.spaces.tasks import Strict

CAMERA = spaces.Dict(eye=spaces.Box(0, 255, (36, 36, 1), np.uint8), state=spaces.Box(-1, 1, (2,)))
CASES = [
    (
        sb3_contrib.RecurrentPPO,
        "MlpLstmPolicy",
        spaces.Box(-1, 1, (3,)),
        {"lstm_hidden_size": 4, "n_lstm_layers": 2},
        ".onnx",
    ),
    (stock.PPO, "MultiInputPolicy", CAMERA, {"features_extractor_kwargs": {"cnn_output_dim": 8}}, ".pt2"),
]


@pytest.mark.parametrize(("algorithm", "policy", "space", "policy_kwargs", "suffix"), CASES, ids=["lstm", "image"])
def test_printed_code_follows_predict(algorithm, policy, space, policy_kwargs, suffix, tmp_path, capsys):
    if suffix == ".onnx":
        pytest.importorskip("onnxruntime")
    env = VecFrameStack(DummyVecEnv([lambda: Strict(space, spaces.Box(-1, 1, (2,)))]), 3)
    settings = {"n_steps": 8, "batch_size": 8, "seed": 0, "policy_kwargs": policy_kwargs | {"ortho_init": False}}
    agent = with_safe_files(algorithm)(policy, env, **settings)
    sb3_lab.export_agent(agent, tmp_path / f"agent{suffix}")
    *setup, reset, step = capsys.readouterr().out.partition("\n\n")[2].splitlines()
    assert ("ORT_DISABLE_TELEMETRY" in setup[0]) == (suffix == ".onnx")
    exec("\n".join(setup), variables := {})
    stacks, state, dones = env.reset(), None, np.array([True])
    for _ in range(8):
        if dones[0]:
            exec(reset, variables)
        frames = {key: rows[0] for key, rows in env.venv.buf_obs.items()}
        variables["observation"] = frames.get(None, frames)
        exec(step, variables)
        actions, state = agent.predict(stacks, state, dones, deterministic=True)
        np.testing.assert_allclose(variables["action"], actions[0], atol=1e-5)
        stacks, _, dones, _ = env.step(actions)
