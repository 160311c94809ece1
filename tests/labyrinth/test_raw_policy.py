import gymnasium as gym
import numpy as np
import pytest
import torch

import sb3_lab
from sb3_lab.errors import UserError
from sb3_lab.games.labyrinth.matches import Rules, play_match
from sb3_lab.games.labyrinth.opponents import _to_player
from tests.exporting.test_graphs import run
from tests.labyrinth.agents import agent, create_midgame, have_same_weights, rotated, to_batch, transposed
from tests.labyrinth.referee import Maze
from tests.learners.tasks import is_compiled

RAW = "LabyrinthRawPolicy"


def untrained(**env_kwargs):
    network = agent(RAW, env_kwargs=env_kwargs).q_net
    torch.nn.init.normal_(network.table)
    return network.requires_grad_(False)


@pytest.fixture(scope="module")
def trained():
    settings = {"batch_size": 128, "learning_rate": 5e-3, "target_update_interval": 1_000, "buffer_size": 30_000}
    return agent(RAW, n_envs=64, compile=True, loss="mse", **settings).learn(30_000)


@pytest.mark.parametrize("symmetry", [rotated, transposed])
@pytest.mark.parametrize(("size", "players"), [(5, 1), (7, 2), (9, 3)])
def test_a_position_and_its_mirror_images_get_the_same_values(symmetry, size, players):
    # Off the middle lines, from which a view and its mirror image are equally fit.
    observation = create_midgame(size, players).observation() | {
        "target": np.array([1]),
        "pawns": np.arange(players) + size - 1,
    }
    network, values = untrained(size=size, players=players), []
    for view in (observation, symmetry(observation)):
        mask = Maze(view).mask()
        values.append(network(to_batch(view | {"action_mask": mask}))[0, mask > 0].sort().values)
    torch.testing.assert_close(*values)


@pytest.mark.parametrize("target", [7, 25], ids=["on the board", "on the spare"])
def test_the_value_that_is_trained_is_the_value_that_is_played(target):
    network, observation = untrained(), to_batch(create_midgame().observation() | {"target": np.array([target])})
    copies = {key: part.expand(800, *part.shape[1:]) for key, part in observation.items()}
    torch.testing.assert_close(network.chosen(copies, torch.arange(800)).T, network(observation))


def test_first_layer_weights_apply_to_the_whole_window_and_then_to_its_pushed_line():
    network, tiles = untrained(), torch.rand(5, 5, 4, generator=torch.Generator().manual_seed(0))
    reader, cards = network.round_target, torch.tensor([[3]])
    view = network.views.around(torch.tensor([[10]]), torch.tensor([[0]]))  # row 2, column 0; column 1 is pushed down
    window, pushed_line = torch.zeros(2, 5, 5, 4)
    window[:, 2:], pushed_line[:, 3] = tiles[:, :3], tiles[:, 1]
    expected = reader.tiles(torch.cat([window, pushed_line]).flatten())
    expected = expected + reader.kind(network.views.kind[view]) + reader.cards(cards)
    openings = torch.cat([tiles.flatten(), torch.zeros(4)])[None]
    torch.testing.assert_close(reader(network.views, view, openings, cards), expected)


def test_a_few_compiled_seconds_rival_greedy(trained):
    assert is_compiled(trained)
    assert play_match(_to_player(trained), _to_player("greedy"), 200, 0, Rules(5)).won.mean() > 0.25


def test_it_is_saved_and_exported_whole(trained, tmp_path):
    trained.save(tmp_path / "agent")
    loaded, observation = sb3_lab.load(tmp_path / "agent.zip"), gym.make_vec("Labyrinth5x5-v0", 50).reset(seed=1)[0]
    file = sb3_lab.export_agent(trained, tmp_path / "agent.onnx")
    actions = run(file, *(observation[key] for key in trained.observation_space))
    assert have_same_weights(trained, loaded)
    assert (actions == loaded.predict(observation, deterministic=True)[0]).mean() > 0.95  # rounding may break a tie


def test_factored_actions_train_the_same_weights_as_flat_ones():
    assert have_same_weights(
        *(agent(RAW, env_kwargs={"action_mode": mode}).learn(120) for mode in ("flat", "factored"))
    )


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"env_kwargs": {"action_mode": "phased"}}, "scores whole moves"),
        ({"dueling": True}, "Turn dueling and distributional off"),
        ({"distributional": True}, "Turn dueling and distributional off"),
        ({"policy_kwargs": {"net_arch": []}}, "needs a hidden layer"),
        ({"normalize_observations": True}, "must not be normalised"),
    ],
)
def test_what_it_cannot_do_is_refused(settings, expected_error):
    with pytest.raises(UserError, match=expected_error):
        agent(RAW, **settings)
