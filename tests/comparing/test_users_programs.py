"""Code that lives in a script or a notebook, on several workers."""

import base64
import os
import re
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from sb3_lab.errors import UserError

SCRIPT = """
import gymnasium as gym
import sb3_lab

print("the script begins")
WAGE = 3

class Paying(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    metadata = {"render_modes": ["rgb_array"]}

    def __init__(self, render_mode=None):
        pass

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, WAGE * action, True, False, {}

class Times(gym.ActionWrapper):
    def action(self, action):
        return 10

class Mine(sb3_lab.TabularQ):
    def __init__(self, *arguments, boldness=1.0, **keywords):
        super().__init__(*arguments, **keywords)

gym.register("Paying-v0", "__main__:Paying")
short = {"n_timesteps": 20, "eval_freq": 10, "eval_episodes": 1, "final_episodes": 1}
wrapped = sb3_lab.preset(Mine, lambda: gym.make("Paying-v0"), params=short | {"env_wrapper": "__main__.Times"})
study = sb3_lab.tune_run(wrapped, space={"boldness": [2.0]}, n_trials=2, finalists=0, workers=2, verbose=0)
print([(row.value, row.settings["boldness"]) for row in study.trials])
"""

ENVIRONMENT_CELL = """
import gymnasium as gym
import numpy as np
import sb3_lab

class Lever(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), PRIZE * float(action), True, False, {}

PRIZE = 1
gym.register("Lever-v0", Lever)
"""
# One run is left unfinished, so that a worker must also resume with code that it has from the notebook alone.
SETTINGS_CELL = """
short = dict(n_timesteps=80, eval_freq=40, eval_episodes=1, final_episodes=2, learning_starts=10, learning_rate=0.1)
short |= dict(n_envs=1, train_freq=1, gradient_steps=1, exploration_duration=1, compile=False)
short |= dict(policy_kwargs={"net_arch": []})
variants = {"Munchausen": sb3_lab.preset(MunchausenDQN, "Lever-v0", params=short | {"alpha": 0.5})}
record = sb3_lab.compare_runs(variants, seeds=1, workers=1, verbose=0).rows[0].folders[0] / "run.json"
record.write_text(json.dumps(json.loads(record.read_text()) | {"finish": None}))
variants["DQN"] = sb3_lab.preset("dqn", "Lever-v0", params=short)
"""


def test_a_script_with_no_guard_tunes_its_own_classes(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["the script begins", "[(30.0, 1.0), (30.0, 2.0)]"], done.stderr


def test_a_notebook_compares_the_manuals_munchausen_dqn_with_dqn_and_shows_the_plot(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable))
    manual = (Path(__file__).parents[2] / "docs/how-to/changing-a-loss.md").read_text(encoding="utf-8")
    munchausen = re.search(r"class MunchausenDQN.*?\n\n\n", manual, re.S)[0]
    comparison = "sb3_lab.compare_runs(variants, seeds=2, workers=2)"
    sources = ["import json", ENVIRONMENT_CELL, munchausen, SETTINGS_CELL, comparison]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()

    *progress, shown = notebook.cells[-1].outputs
    assert "training 4, 2 at a time" in progress[0].text
    rows = re.findall(r"<tr><td>\d</td><td>(\w+)</td><td>(.*?)</td>", shown.data["text/html"])
    assert sorted(rows) == [("DQN", "1.00"), ("Munchausen", "1.00")]
    (plot,) = tmp_path.glob("logs/compare/Lever-v0/Munchausen-vs-DQN-*/curves.png")
    assert base64.b64encode(plot.read_bytes()).decode() in shown.data["text/html"]
    assert base64.b64decode(shown.data["image/png"]) == plot.read_bytes()


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="The stored digests are of Python 3.14's bytecode.")
def test_a_study_and_a_comparison_of_version_2_continue_until_their_data_changes(tmp_path, monkeypatch, capsys):
    def run_script(trial_count):
        monkeypatch.setattr(sys, "argv", ["script.py", str(trial_count)])
        runpy.run_path("script.py", run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sb3_lab.runs.reporting.curve.draw_curve", lambda *arguments: None)  # slow
    monkeypatch.setattr("sb3_lab.studies.comparison.plot.draw_curves", lambda path, standings: path.touch())
    monkeypatch.setattr("sb3_lab.studies.tuning.plots.draw_plots", lambda study: None)
    with zipfile.ZipFile(Path(__file__).parents[1] / "tuning/version_2.zip") as archive:
        archive.extractall()
    os.utime("wage.txt", (1e9, 1e9))
    output = run_script(2)
    assert "nothing to train" in output and "Continuing after 1 trials" in output and "changed" not in output
    Path("wage.txt").write_text("3")
    with pytest.raises(UserError, match=r"has changed \(file wage\.txt\)"):
        run_script(3)
    assert "mean return 3.00" in capsys.readouterr().out
