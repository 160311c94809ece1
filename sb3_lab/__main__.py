"""The ``sb3-lab`` command, which hands over to ``sb3_lab.NAME``."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from sb3_lab.common.utils.release import RELEASE
from sb3_lab.config.cli import USAGE_ERROR, run_program
from sb3_lab.errors import format_suggestion

COMMANDS = {
    "train": "train an agent, or resume a run",
    "evaluate": "evaluate a trained agent, or record a video",
    "export": "export an agent to ONNX, torch.export or stock SB3",
    "tune": "tune hyperparameters with Optuna",
    "compare": "rank algorithms or variants over several seeds",
    "play": "play a game yourself, or watch an agent",
    "tournament": "play a round-robin tournament in a turn-based game",
}


def format_usage() -> str:
    rows = "\n".join(f"  {name:<12}{purpose}" for name, purpose in COMMANDS.items())
    return f"usage: sb3-lab COMMAND [flags]\n\ncommands:\n{rows}\n\n`sb3-lab COMMAND --help` lists a command's flags."


def main(argv: Sequence[str] | None = None) -> int:
    name, *flags = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in COMMANDS:
        return importlib.import_module(f"sb3_lab.{name}").main(flags)
    if name in ("-h", "--help", "--version"):
        print(f"sb3-lab {RELEASE}" if name == "--version" else format_usage())
        return 0
    print(
        f"sb3-lab: Unknown command {name!r}.{format_suggestion(name, COMMANDS)} See `sb3-lab --help`.", file=sys.stderr
    )
    return USAGE_ERROR


def console_script() -> NoReturn:
    """Find the user's modules in the current folder, as ``python -m`` does."""
    sys.path.append(str(Path.cwd()))  # last, so that a file there never replaces an installed package
    run_program(main)


if __name__ == "__main__":
    run_program(main)
