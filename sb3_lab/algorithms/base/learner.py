"""``Learner``: the base class of every algorithm that runs on the engine."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from sb3_lab import registry
from sb3_lab.engine.batch import Batch
from sb3_lab.engine.engine import Engine
from sb3_lab.engine.inference import InferenceSpec
from sb3_lab.engine.interface import Switch
from sb3_lab.engine.updater import UpdateStep
from sb3_lab.errors import DivergenceError, UserError, format_suggestion
from sb3_lab.storage.agent import SafeAgent


class Learner(SafeAgent):
    """An algorithm whose update and inference the engine compiles. It goes before SB3's class among the bases.

    A subclass declares `make_batch`, `get_update_steps` and, if it wants compiled acting, `get_inference_specs`.
    Its ``train`` fills the batch and runs the updater that `get_updater` returns.

    :param compile: ``"auto"`` compiles all but short runs on a CPU, if the traced code is built in or ``compilable``.
    :param bfloat16: Run large matrix multiplications in bfloat16. ``"auto"`` does so if the CPU supports it.
    """

    traced_methods: ClassVar[tuple[str, ...]] = ("get_update_steps",)
    """The methods that run inside a program. A class that defines one is compiled if it has ``compilable = True``."""
    inference_methods: ClassVar[tuple[str, ...]] = ("_predict_actions",)
    """The methods that run inside ``predict``'s program."""
    structural_attributes: ClassVar[tuple[str, ...]] = ()
    """The attributes that `get_update_steps`, `get_target_networks` and `make_batch` read."""
    stored_attributes: ClassVar[tuple[str, ...]] = ("compile", "bfloat16")
    transient_attributes: ClassVar[tuple[str, ...]] = ("_engine",)
    batch_size: Any

    def __init__(self, *args: Any, compile: Switch = "auto", bfloat16: Switch = False, **kwargs: Any) -> None:
        self.compile, self.bfloat16 = compile, bfloat16
        super().__init__(*args, **kwargs)

    def make_batch(self, batch_size: int) -> Batch:
        """Allocate the arrays that the update steps read, as with `Batch.allocate`."""
        raise NotImplementedError

    def get_batch_traits(self) -> list[Any]:
        """Return any further values that `make_batch` depends on. A change to one makes a new batch."""
        return []

    def get_update_steps(self) -> Sequence[UpdateStep]:
        """Return the parts of one update, in order."""
        raise NotImplementedError

    def get_target_networks(self) -> Sequence[tuple[nn.Module, nn.Module]]:
        """Return each online network with its target network."""
        return []

    def get_inference_specs(self) -> dict[str, InferenceSpec]:
        """Return the functions that `infer` can call, by name."""
        return {}

    def estimate_update_count(self, total_timesteps: float) -> float:
        """Return how many updates a run of this length takes, which decides whether ``"auto"`` compiles."""
        return total_timesteps / self.batch_size

    def apply_settings(self) -> None:
        """Carry attributes that a user may have changed over to the objects that use them."""

    def get_updater(self, batch_size: int) -> Any:
        """Return an `Updater` for the model's current structure. Its ``batch`` is from `make_batch`."""
        return self._engine.get_updater(self, batch_size)

    def infer(self, name: str, *inputs: Any) -> Any:
        """Call a function of `get_inference_specs` with arrays, and return arrays."""
        return self._engine.infer(self, name, *inputs)

    def will_compile(self, total_timesteps: int) -> bool:
        """Return whether a run of this length is compiled. The result does not depend on the cache."""
        return self._engine.will_compile(self, total_timesteps)

    def prepare(self) -> None:
        """Compile now what would be compiled at its first use. Call it once training has begun; it trains nothing."""
        self._engine.prepare(self)

    def learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> Self:
        step_count: Any = total_timesteps if total_timesteps == math.inf else int(total_timesteps)
        with self._engine.enter_learn(self):
            return super().learn(step_count, *args, **kwargs)  # type: ignore[safe-super]

    def _get_policy_from_name(self, policy_name: str) -> type[BasePolicy]:
        policies = (
            {**registry.get_game_policies(), **self.policy_aliases} if policy_name not in self.policy_aliases else {}
        )
        if not (policy := self.policy_aliases.get(policy_name) or policies.get(policy_name)):
            raise UserError(
                f"{type(self).__name__} has no policy named {policy_name!r}.{format_suggestion(policy_name, policies)}"
            )
        return registry.import_reference(policy)

    def _setup_model(self) -> None:
        self._engine = Engine()
        self._validate_settings()
        super()._setup_model()
        self.apply_settings()

    def _validate_settings(self) -> None:
        for name in ("compile", "bfloat16"):
            if getattr(self, name) not in (True, False, "auto"):
                raise UserError(f"{name} must be True, False or 'auto', not {getattr(self, name)!r}.")

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise UserError("This model has env=None. Pass env= to load(), or call set_env(), before learn().")
        self._validate_settings()
        total_timesteps, callback = super()._setup_learn(*args, **kwargs)
        self._engine.begin_training(self, total_timesteps, callback)
        return total_timesteps, callback

    def _allocate_observations(self, row_count: int, float_keys: Sequence[str | None] = ()) -> Any:
        """Return zeros in the shapes and dtypes of the observation space, but float32 under ``float_keys``."""

        def allocate(key: str | None, part: Any) -> np.ndarray:
            return np.zeros((row_count, *part.shape), dtype=np.float32 if key in float_keys else part.dtype)

        if isinstance(space := self.policy_input_space, spaces.Dict):
            return {key: allocate(key, part) for key, part in space.items()}
        return allocate(None, space)

    def _record_metrics(self, metrics: dict[str, float], hint: str) -> None:
        self._engine.publish_gradients()
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, value in metrics.items():
            if not math.isfinite(value):
                raise DivergenceError(f"At step {self.num_timesteps}: the {name} is {value}. {hint}")
            self.logger.record(f"train/{name}", value)


def validate_shape(method: str, result: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A loss of ``[n]`` against targets of ``[n, 1]`` would broadcast, and silently learn the wrong values."""
    if result.shape != shape:
        raise UserError(f"{method} must return a tensor of shape {list(shape)}, not {list(result.shape)}.")
    return result
