"""The manual's example of a changed loss."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from sb3_lab.algorithms.base.replay_batch import Transitions
from sb3_lab.engine import engine
from tests.learners.tasks import SMALL, OneState, Strict, is_compiled, weights


@pytest.fixture(scope="module")
def example():
    page = (Path(__file__).parents[2] / "docs/how-to/changing-a-loss.md").read_text(encoding="utf-8")
    names = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)\nMunchausenDQN\(", page, re.DOTALL)[1], names)
    return names


def test_its_target_by_hand(example):
    model = example["MunchausenDQN"]("MlpPolicy", OneState(spaces.Discrete(2)), alpha=0.5, temperature=0.5, **SMALL)
    with torch.no_grad():
        model.q_net_target.q_net[-1].weight.zero_()
        model.q_net_target.q_net[-1].bias.copy_(torch.tensor([0.0, 0.5 * math.log(3)]))  # a policy of 1/4 and 3/4
    one = torch.ones(1, 1)
    target = model.q_targets(Transitions(one, 0 * one.long(), one, 2 * one, 0 * one, 0.9 * one, one, None))
    assert target.item() == pytest.approx(2 + 0.5 * 0.5 * math.log(1 / 4) + 0.9 * 0.5 * math.log(4))


def test_it_is_compiled_once_while_a_callback_anneals_it(example, monkeypatch):
    monkeypatch.setattr(engine, "MIN_UPDATES_TO_COMPILE", 1)
    monkeypatch.setattr(engine, "FREE_REBUILDS", 0)
    models = [
        example["MunchausenDQN"](
            "MlpPolicy", Strict("method"), 1e-2, temperature=1.0, **SMALL | {"compile": mode}
        ).learn(200, example["Cooling"]())
        for mode in ("auto", False)
    ]
    assert is_compiled(models[0]) and models[0].temperature < 0.9
    np.testing.assert_allclose(*map(weights, models), atol=1e-3)
