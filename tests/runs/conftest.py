import pytest

from sb3_lab.runs.reporting import curve
from tests.runs.toys import Mishap


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Mishap, "planned", None)


@pytest.fixture
def no_curve(monkeypatch):
    """Drawing takes longer than these tests' training."""
    monkeypatch.setattr(curve, "draw_curve", lambda *arguments: None)
