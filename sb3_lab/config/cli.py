"""What every command shares: one-line errors, exit statuses and the flags that choose settings.

Nothing heavy is imported here, so that ``--help`` answers at once. Commands import their work inside ``run``.
"""

import argparse
import atexit
import gc
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from sb3_lab.errors import DivergenceError, UserError, format_suggestion, is_user_code_error

FAILED, USAGE_ERROR, INTERRUPTED = 1, 2, 130
MAX_SEED = 2**32 - 1  # numpy's and RL Zoo's


class Parser(argparse.ArgumentParser):
    """The parser of ``sb3-lab NAME``. A wrong flag is a ``UserError`` rather than a page of usage."""

    def __init__(self, name: str, description: str | None, examples: str = "") -> None:
        super().__init__(
            prog=f"sb3-lab {name}",
            description=description,
            epilog=f"examples:\n{examples}" if examples else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def parse(self, argv: Sequence[str] | None) -> argparse.Namespace:
        args, unknown = self.parse_known_args(argv)
        if unknown:
            near = format_suggestion(unknown[0].partition("=")[0], self._option_string_actions)
            raise UserError(f"Unknown argument {unknown[0]!r}.{near} See `{self.prog} --help`.")
        return args


def run_command(parser: Parser, run: Callable[[argparse.Namespace], int | None], argv: Sequence[str] | None) -> int:
    """Parse ``argv``, call ``run`` and return the exit status. Errors that users can act on become one line."""
    try:
        return run(parser.parse(argv)) or 0
    except UserError as error:
        return _report_error(parser, error, USAGE_ERROR)
    except (DivergenceError, OSError) as error:
        if isinstance(error, OSError) and is_user_code_error(error):
            raise
        return _report_error(parser, error, FAILED)
    except KeyboardInterrupt as stop:
        return _report_error(parser, stop, getattr(stop, "status", INTERRUPTED))


def run_program(main: Callable[[], int]) -> NoReturn:
    """Run ``main`` and exit. Searching the libraries' objects for cycles took a third of a short command's time."""
    gc.set_threshold(100_000)
    atexit.register(_skip_final_collections)
    sys.exit(main())


def _skip_final_collections() -> None:
    """Leave the libraries' objects to the operating system, which frees them faster than the interpreter does."""
    gc.collect()  # closes the files that a finished run's callbacks and environments hold
    gc.freeze()
    # nanobind extensions, such as triton, would report the frozen objects as leaks after Python has shut down.
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _report_error(parser: Parser, error: BaseException, status: int) -> int:
    sentences = [*str(error).splitlines(), *getattr(error, "__notes__", ())] or ["Interrupted."]
    print(f"{parser.prog}: {' '.join(sentences)}", file=sys.stderr)
    return status


def make_integer_type(minimum: int, maximum: int = 2**62) -> Callable[[str], int]:
    """An argparse type for a whole number in a range, also when written ``1e5`` or ``100_000``."""

    def convert(text: str) -> int:
        try:
            number = float(text)
        except ValueError:
            number = float("nan")
        if not (number.is_integer() and minimum <= number <= maximum):
            bounds = f"of at least {minimum}" if maximum == 2**62 else f"from {minimum} to {maximum}"
            raise argparse.ArgumentTypeError(f"expected a whole number {bounds}, not {text!r}")
        return int(number)

    return convert


def add_pairs_flag(parser: argparse.ArgumentParser, *names: str, help: str) -> None:
    """A flag that gathers ``KEY:VALUE`` words into a list, also when it is given twice."""
    parser.add_argument(*names, nargs="+", action="extend", default=[], metavar="KEY:VALUE", help=help)


def get_overrides(args: argparse.Namespace, own_flags: Mapping[str, Any]) -> dict[str, Any]:
    """The changes to a preset that the flags ask for. Those given of ``own_flags`` go over ``-params``."""
    from sb3_lab.config.values import parse_pairs

    settings = ({"final_episodes": args.eval_episodes} if args.eval_episodes else {}) | parse_pairs(args.hyperparams)
    for name in ("env_kwargs", "eval_env_kwargs"):
        settings |= {f"{name}.{key}": value for key, value in parse_pairs(getattr(args, name, ())).items()}
    flags = {**own_flags, "eval_freq": args.eval_freq, "eval_episodes": args.eval_episodes}
    flags["max_env_instances"] = args.max_env_instances
    return settings | {name: value for name, value in flags.items() if value is not None}


def add_warm_start_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--trained-agent", metavar="RUN", help="warm-start from a run, model file or shipped agent")
    add("--layers", metavar="NAME", help="transfer only the layers whose name contains this, such as cnn")


def add_trust_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trust",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODULE",
        help="your own modules that a saved run may import",
    )


def add_instance_limit_flag(parser: argparse.ArgumentParser) -> None:
    description = "the maximum number of open environment instances"
    parser.add_argument("--max-env-instances", type=make_integer_type(1, 65_536), metavar="N", help=description)


def add_cluster_flag(parser: argparse.ArgumentParser, work: str) -> None:
    parser.add_argument("--cluster", metavar="ADDRESS", help=f"a Dask scheduler whose workers run {work}")


def add_gym_packages_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gym-packages",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODULE",
        help="modules that register environments or algorithms",
    )
