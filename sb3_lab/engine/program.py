"""A function of fixed tensors, run eagerly until it is compiled."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from sb3_lab.engine.compiler.tracing import trace
from sb3_lab.engine.guards.model_reads import ModelReads

type Context = Callable[[], contextlib.AbstractContextManager[Any]]


class Program:
    """Runs ``function``, which leaves its results in fixed tensors, inside ``contexts``.

    ``compiler`` is called with the program at its first use: a subclass with its own ``train`` may never update.
    """

    def __init__(
        self,
        function: Callable[[], None],
        contexts: Sequence[Context] = (),
        compiler: Callable[[Program], None] | None = None,
    ) -> None:
        self._function, self._contexts, self._compiler = function, contexts, compiler
        self.run_eagerly = self._run_in_contexts if contexts else function
        self.run: Callable[[], object] = self._prepare_and_run if compiler else self.run_eagerly
        self.reads: ModelReads | None = None
        self.allocate_outputs: Callable[[], bool] = bool
        self.refresh_inputs: Callable[[], object] = int  # gives a compiled graph the model's present floats
        self.prefetch_noise: Callable[[int], object] = int  # eager code draws as it runs

    @property
    def is_compiled(self) -> bool:
        return self.reads is not None

    def prepare(self) -> None:
        if self._compiler is not None:
            self._compiler(self)
            self._compiler, self.run = None, self.run if self.is_compiled else self.run_eagerly

    def _prepare_and_run(self) -> None:
        self.prepare()
        self.run()

    def trace(self) -> Any:
        """An inference function's first trace shows the shapes of its outputs, and the second writes them."""
        result = trace(self.run_eagerly)
        return trace(self.run_eagerly) if self.allocate_outputs() else result

    def use_graph(self, run: Callable[[], object], reads: ModelReads) -> None:
        self.run, self.reads, self.refresh_inputs = run, reads, reads.refresh_inputs

    def _run_in_contexts(self) -> None:
        with contextlib.ExitStack() as stack:
            for context in self._contexts:
                stack.enter_context(context())
            self._function()
