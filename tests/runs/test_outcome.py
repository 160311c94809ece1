import io
from pathlib import Path

import pytest
from PIL import Image
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes

import sb3_lab
from sb3_lab.errors import UserError


@pytest.fixture
def config():
    return sb3_lab.preset("tabular", "FrozenLake-v1").changed(n_timesteps=250, n_envs=1, eval_freq=10, eval_episodes=2)


def test_callback_objects_and_functions_run_and_can_end_the_run(config):
    stopper, calls = StopTrainingOnMaxEpisodes(2), []
    outcome = sb3_lab.train_run(config, callback=[stopper, lambda *scopes: calls.append(1) or True])
    assert stopper.n_episodes == 2
    assert outcome.evaluations[-1].timesteps == len(calls) == stopper.num_timesteps < 250


def test_a_callbacks_class_is_refused_before_a_folder_is_made(config):
    with pytest.raises(UserError, match="instances"):
        sb3_lab.train_run(config, log_folder="logs", callback=StopTrainingOnMaxEpisodes)
    assert not Path("logs").exists()


def test_an_outcome_prints_briefly_and_shows_a_table_and_the_curve(config):
    outcome = sb3_lab.train_run(config, log_folder="logs")
    assert (outcome.folder / "config.yml").is_file()
    assert repr(outcome).splitlines()[1:] == [
        f"  {outcome.evaluations[-1].return_measure}",
        *outcome.verdict.lines(),
        f"The run is in {outcome.folder}.",
    ]
    page = outcome._repr_html_()
    assert (page.count("<tr>"), page.count("<img")) == (10, 1)
    assert "<td>250</td>" in page


def test_an_outcome_with_no_folder_and_no_evaluation_still_shows(config):
    outcome = sb3_lab.train_run(config.changed(eval_freq=0))
    assert "250 steps" in repr(outcome)
    assert Image.open(io.BytesIO(outcome._repr_png_())).format == "PNG"
