"""The manual's ``python`` blocks run as written, a page at a time. Fragments that need more are fenced as ``py``."""

import json
import re
from pathlib import Path

import jupytext
import nbformat
import pytest
from nbclient import NotebookClient

import sb3_lab
from sb3_lab import registry

ROOT = Path(__file__).parent.parent
TUTORIALS = ROOT / "docs/tutorial"
TEXTS = {page: page.read_text(encoding="utf-8") for page in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]}
EXAMPLES = {
    page: blocks
    for page, text in TEXTS.items()
    if page.parent != TUTORIALS and (blocks := re.findall(r"```python\n(.*?)```", text, re.S))
}


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    if re.search(r"\.onnx\b", "".join(EXAMPLES[page])):
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    for registered in ("_custom_algorithms", "_custom_games"):
        monkeypatch.setattr(registry, registered, {})
    names = {}
    for block in EXAMPLES[page]:
        exec(compile(block, str(page), "exec"), names)
    assert len(names) > 2, "the examples made nothing"


def read_notebook(page):
    return nbformat.read(page.with_suffix(".ipynb"), as_version=4)


def run_tutorial(name, directory):
    """Execute the tutorial's notebook in ``directory``, and return what it printed."""
    pytest.importorskip("onnxruntime")
    notebook = NotebookClient(read_notebook(TUTORIALS / name), resources={"metadata": {"path": str(directory)}})
    return "".join(output.get("text", "") for cell in notebook.execute().cells for output in cell.get("outputs", ()))


@pytest.mark.parametrize("page", sorted(TUTORIALS.glob("*.md")), ids=lambda page: page.name)
def test_the_notebook_matches_the_tutorial(page):
    expected, actual = (
        [(cell.cell_type, cell.source) for cell in notebook.cells]
        for notebook in (jupytext.read(page), read_notebook(page))
    )
    assert actual == expected, "run `make docs`"


def test_the_first_tutorial_trains_and_ranks_agents(tmp_path):
    printed = run_tutorial("first-agent", tmp_path)
    assert "The agent outscores random play" in printed
    assert re.search(r"^1 +default .*\n2 +myopic ", printed, re.M)
    assert (tmp_path / "logs/dqn/Greenhouse_1/curve.png").exists()


def test_the_second_tutorial_beats_the_controller_within_its_budgets(tmp_path):
    printed = run_tutorial("logged-controller", tmp_path)
    rows = re.findall(r"^(.+): return (\S+), cost (\S+)$", printed, re.M)
    returns, costs = ({row[0]: float(row[column]) for row in rows} for column in (1, 2))
    assert returns["exported agent"] > max(returns["controller"], returns["offline agent"])
    assert costs["exported agent"] < 2  # max_cost is 1, and the run estimates the mean from few episodes
    env_steps = json.loads((tmp_path / "logs/sac/Dryer-v0_2/run.json").read_text())["env_steps"]
    assert env_steps["training"] == 3_000
    assert sum(env_steps.values()) <= 3_600


def get_anchors(page):
    headings = re.findall(r"^#+ (.+)", TEXTS[page], re.M) + re.findall(r"^::: (.+)", TEXTS[page], re.M)
    return {re.sub(r"[^\w .-]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", TEXTS, ids=lambda page: page.name)
def test_the_links_resolve(page):
    for path, anchor in re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"]*)#?([^)"]*)', TEXTS[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        assert not anchor or anchor.lower() in get_anchors(target), f"{path}#{anchor}"


def test_the_reference_has_every_public_name():
    shown = re.findall(r"^::: sb3_lab\.(\w+)$", TEXTS[ROOT / "docs/reference/api.md"], re.M)
    assert set(sb3_lab.__all__) - set(shown) == set()
