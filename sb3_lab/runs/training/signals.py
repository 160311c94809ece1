"""Ctrl-C and SIGTERM, put off until the training state is consistent enough to checkpoint."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class Stopped(KeyboardInterrupt):
    """A signal ended the run. ``status`` is the shell's: 130 for Ctrl-C, 143 for SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.status = 128 + signal_number


@contextmanager
def install_signal_handler(
    handler: Callable[[int, FrameType | None], None] | signal.Handlers, *numbers: int
) -> Iterator[None]:
    """Install ``handler`` for a while. Python delivers signals to the main thread only, so elsewhere do nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class StopRequest:
    """Remembers a signal until ``check`` is called. A second Ctrl-C does not wait."""

    def __init__(self) -> None:
        self.signal_number = 0
        self._is_immediate = False

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        with install_signal_handler(self._receive, signal.SIGINT, signal.SIGTERM):
            yield

    @contextmanager
    def interrupt_immediately(self) -> Iterator[None]:
        """Stop without delay inside this block, which must leave the training state alone."""
        self._is_immediate = True
        try:
            self.check()
            yield
        finally:
            self._is_immediate = False

    def check(self) -> None:
        if self.signal_number:
            raise Stopped(self.signal_number)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        is_second_interrupt = self.signal_number == number == signal.SIGINT
        self.signal_number = number
        if self._is_immediate or is_second_interrupt:
            self._is_immediate = False
            self.check()
