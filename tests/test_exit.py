import subprocess
import sys

PROGRAM = """
import atexit, sys
from sb3_lab.config.cli import run_program

class Callback:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        print("finalized")

def main():
    import onnx  # a nanobind extension
    atexit.register(print, "exit handler", file=sys.stderr)
    Callback()
    return 3

run_program(main)
"""


def test_a_command_runs_finalizers_and_exit_handlers_and_reports_no_leaks():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (3, "finalized\n", "exit handler\n")
