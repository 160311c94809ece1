"""The errors that users are meant to read."""

import contextlib
import difflib
import opcode
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import TracebackType

import gymnasium as gym

_LIBRARIES = frozenset(
    {"sb3_lab", "sb3_lab_envs", "stable_baselines3", "sb3_contrib", "gymnasium", "torch", "numpy", "numba"}
    | {"ale_py", "pettingzoo", "mujoco", "Box2D", "PIL", "pygame", "matplotlib", "imageio", "imageio_ffmpeg"}
    | {"tensorboard", "filelock", "psutil", "tqdm", "optuna", "sqlalchemy", "flask", "waitress", "wandb"}
)
_STDLIB_DIRECTORIES = (str(Path(difflib.__file__).parent), str(Path(sys.base_exec_prefix, "DLLs")))


class UserError(ValueError):
    """An invalid setting or input. The message is one line with the cause and the fix."""


class DivergenceError(RuntimeError):
    """Training encountered a non-finite observation, reward or loss."""


def is_library_module(module_name: str) -> bool:
    """Whether a module belongs to this package, its dependencies or the standard library. The rest is user code."""
    package = module_name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A user's sched.py or trace.py shadows the standard module of that name.
    file = getattr(sys.modules.get(package), "__file__", None)
    return package != "__main__" and (file is None or file.startswith(_STDLIB_DIRECTORIES))


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return `` Did you mean 'x'?`` for the choice nearest to ``name``, or nothing if none is near."""
    by_folded_name = {choice.casefold(): choice for choice in choices}
    near = difflib.get_close_matches(name.casefold(), by_folded_name, n=1)
    return f" Did you mean {by_folded_name[near[0]]!r}?" if near else ""


def reject_reset_tuple(observation: object) -> None:
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise UserError("predict() got (observation, info). Unpack what reset() returns: obs, info = env.reset().")


@contextlib.contextmanager
def as_user_error(subject: str) -> Iterator[None]:
    """Report a constructor's refusal of the user's settings as one line. A bug in their code keeps its traceback."""
    try:
        yield
    except UserError:
        raise
    except (TypeError, ValueError, LookupError, AssertionError, RuntimeError, gym.error.Error) as error:
        if is_user_code_error(error):
            raise
        cause = re.sub(r" was raised from the environment creator.*", "", " ".join(str(error).split()))
        cause = cause if isinstance(error, TypeError | ValueError) else f"{type(error).__name__}: {cause}"
        raise UserError(f"Cannot set up {subject} with these settings: {cause}") from error


def is_user_code_error(error: BaseException) -> bool:
    """Whether ``error`` arose in the user's own code, other than by a ``raise ValueError`` that refuses an argument."""
    if hasattr(error, "arose_in_user_code"):  # set by a worker, whose traceback is not pickled
        return error.arose_in_user_code
    user_entries = [
        entry
        for entry in _iterate_traceback(error.__traceback__)
        if not is_library_module(str(entry.tb_frame.f_globals.get("__name__")))
    ]
    if not user_entries:  # Gymnasium re-raises a constructor's TypeError
        return isinstance(error.__context__, TypeError) and is_user_code_error(error.__context__)
    last = user_entries[-1]
    is_deliberate = last.tb_frame.f_code.co_code[last.tb_lasti] == opcode.opmap["RAISE_VARARGS"]
    return not (is_deliberate and isinstance(error, ValueError))


def _iterate_traceback(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
