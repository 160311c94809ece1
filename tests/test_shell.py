import shlex
import sys

import pytest

from sb3_lab.common.utils import shell


@pytest.mark.parametrize(
    ("word", "printed"),
    [
        (r"logs\dqn\CartPole-v1_1", r"logs\dqn\CartPole-v1_1"),
        (r"C:\My runs\it's", '"C:\\My runs\\it\'s"'),
        ("net_arch:[64,64]", '"net_arch:[64,64]"'),  # PowerShell reads a bare comma as a list
        ("a&b", '"a&b"'),
        ("My runs\\", '"My runs\\\\"'),
        ('name:"x"', '"name:""x"""'),
        ("", '""'),
        (r"C:\JANEDO~1\logs", r"C:\JANEDO~1\logs"),
        ("~", '"~"'),
    ],
)
def test_windows_gets_double_quotes_only_where_needed(word, printed):
    assert shell.join(["python", word], "win32") == f"python {printed}"


def test_other_shells_read_back_the_same_words():
    words = ["python", "my runs/it's", "$HOME", ""]
    assert shlex.split(shell.join(words, "linux")) == words


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has short names")
def test_a_program_on_windows_needs_no_quotes(tmp_path):
    path = tmp_path / "Jane Doe" / "Program Files (x86)" / ".venv" / "python.exe"
    path.parent.mkdir(parents=True)
    path.touch()
    named = shell.get_program_path(path)
    assert shell.join([str(named)]) == str(named)
    assert named.samefile(path) and named.parts[-2:] == path.parts[-2:]
