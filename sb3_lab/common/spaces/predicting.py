"""Making ``predict`` take and give what the environment does."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from sb3_lab.common.spaces.actions import ActionAdapter
from sb3_lab.common.spaces.nesting import Flattener

_suspended: ContextVar[Translator | None] = ContextVar("suspended", default=None)


@dataclass(frozen=True)
class Translator:
    flatten: Flattener | None
    actions: ActionAdapter | None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Within this, ``predict`` gives the learner's own actions, as its other methods expect."""
        token = _suspended.set(self)
        try:
            yield
        finally:
            _suspended.reset(token)

    def call(self, predict: Callable[..., Any], owner: Any, /, observation: Any, *args: Any, **kwargs: Any) -> Any:
        if _suspended.get() is self:
            return predict(owner, observation, *args, **kwargs)
        with self.suspended():
            actions, state = predict(owner, self.flatten(observation) if self.flatten else observation, *args, **kwargs)
        if self.actions is None:
            return actions, state
        if actions.ndim > len(self.actions.space.shape or ()):
            return self.actions(actions), state
        batch = self.actions(actions[None])
        return batch[0] if batch.dtype == object else batch[0, ...], state


class TranslatedPredict(functools.partial):
    """Stands on a policy as its ``predict``. It is no code of the user's."""


def translate_predict[Predict: Callable[..., Any]](predict: Predict) -> Predict:
    """For the ``predict`` of an agent that goes by its learner's spaces."""

    @functools.wraps(predict)
    def translated(agent: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (translator := agent._translator) is None:
            return predict(agent, *args, **kwargs)
        if agent._action_reach:
            agent._sync_action_reach()
        return translator.call(predict, agent, *args, **kwargs)

    return translated  # type: ignore[return-value]
