"""What a subclass keeps beside its policy comes back, as it does from SB3's pickles."""

import dataclasses
import enum
from collections import defaultdict

import pytest
import torch
from torch import nn

import sb3_lab
from sb3_lab.storage.archive import read_archive, write_archive
from sb3_lab.storage.resume import InexactResumeWarning


class Mode(enum.Enum):
    PLAIN, BOLD = 1, 2


@dataclasses.dataclass(frozen=True)
class Options:
    width: int = 2
    mode: Mode = Mode.PLAIN


DEFAULTS = Options()


class Curious(sb3_lab.DQN):
    def __init__(self, *args, options=DEFAULTS, **kwargs):
        self.options, self.visits = options, defaultdict(lambda: defaultdict(int))
        self.weight, self.heads = nn.Parameter(torch.zeros(())), [nn.Linear(1, 1)]
        super().__init__(*args, **kwargs)

    def _setup_model(self):
        super()._setup_model()
        self.predictor = nn.Linear(4, self.options.width)
        self.adam = torch.optim.Adam([*self.predictor.parameters(), *self.heads[0].parameters(), self.weight])

    def explore(self):
        self.visits["here"][3] += 1
        self.adam.zero_grad()
        (self.predictor(torch.ones(4)).square().sum() + self.heads[0](self.weight[None] + 1).square().sum()).backward()
        self.adam.step()
        return [self.predictor.weight.tolist(), self.heads[0].weight.item(), self.weight.item(), self.visits["here"][3]]


def curious(**settings):
    return Curious("MlpPolicy", "CartPole-v1", buffer_size=10, options=Options(5, Mode.BOLD), **settings)


def test_a_loaded_model_goes_on_with_its_own_networks_optimisers_and_options(tmp_path):
    model = curious()
    model.explore()
    model.save(tmp_path / "model")
    loaded = Curious.load(tmp_path / "model")
    assert loaded.options == Options(5, Mode.BOLD) and DEFAULTS.width == 2
    assert loaded.explore() == model.explore()
    assert loaded.visits["here"][4] == loaded.visits["there"][4] == 0


def test_a_resumed_one_does_too_and_names_what_it_cannot_be_sure_of(tmp_path):
    model, resumed = curious(seed=0), curious(seed=1)
    model.explore()
    write_archive(tmp_path / "state.zip", "checkpoint", model.get_state())
    with pytest.warns(InexactResumeWarning) as warned:
        resumed.set_state(read_archive(tmp_path / "state.zip", "checkpoint"))
    assert resumed.explore() == model.explore()
    assert any("predictor" in str(item.message) for item in warned)


def test_a_network_that_no_longer_fits_is_named(tmp_path):
    curious().save(tmp_path / "model")
    with pytest.warns(UserWarning) as warned:
        Curious.load(tmp_path / "model", options=Options(3))
    assert any("The saved predictor does not match" in str(item.message) for item in warned)
