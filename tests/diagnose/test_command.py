"""`python -m safeops` runs a program as Python would."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from safeops._diagnose.command import main

TRAINING = """\
import sys, torch
from neighbour import STEPS
print(__name__, sys.argv[1:])
x = torch.tensor([2.0], requires_grad=True)
optimizer = torch.optim.SGD([x], lr=float(sys.argv[1]))
for _ in range(STEPS):
    optimizer.zero_grad()
    x.square().sqrt().backward()
    optimizer.step()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").write_text("STEPS = 4\n")
    (tmp_path / "train.py").write_text(TRAINING)
    return tmp_path / "train.py"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command in this process, which saves importing torch again."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["safeops", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
        monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
        sys.modules.pop("neighbour", None)
        return status, *capsys.readouterr()

    return run


def test_a_fault_is_printed_and_the_status_is_1(script):
    command = [sys.executable, "-m", "safeops", script, "1", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stdout) == (1, "__main__ ['1', '--help']\n")
    assert "safeops: sqrt makes inf in the backward pass, in step 2\n" in done.stderr
    assert f"at {script}:8" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_healthy_program_is_left_alone(run, script):
    assert run(script, "0.1", "--", "-m") == (0, "__main__ ['0.1', '--', '-m']\n", "")


def test_a_module_and_the_step_to_trace_from(run, script, monkeypatch):
    monkeypatch.chdir(script.parent)
    monkeypatch.delitem(sys.modules, "train", raising=False)  # the manual has one too
    status, printed, report = run("--trace-from", "none", "-m", "train", "1", "--trace-from")
    assert (status, printed) == (1, "__main__ ['1', '--trace-from']\n")
    assert "--trace-from 2" in report
    assert "train.py:8" in run("--trace-from", 2, "-m", "train", 1)[2]


def test_a_script_sees_what_it_would_under_python(run, script, monkeypatch):
    script.write_text("import sys; print(sys.argv, __file__, __spec__, sys.path[0])")
    monkeypatch.chdir(script.parent)
    python = subprocess.run([sys.executable, "train.py", "-h"], capture_output=True, text=True)
    assert run("train.py", "-h")[1] == python.stdout


def test_the_programs_own_status_and_traceback(run, script):
    script.write_text("raise SystemExit(7)")
    assert run(script) == (7, "", "")
    script.write_text("{}['key']")
    status, _, printed = run(script)
    assert status == 1
    assert printed.splitlines()[1] == f'  File "{script}", line 1, in <module>'
    assert printed.endswith("KeyError: 'key'\n")


def test_it_says_so_when_there_was_nothing_to_check(run, script):
    script.write_text("pass")
    status, _, printed = run(script)
    assert status == 0
    assert "nothing was checked" in printed


@pytest.mark.parametrize("arguments", [["missing.py"], ["-m", "missing"]])
def test_a_missing_program_gets_pythons_own_answer(run, arguments):
    python = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    status, _, printed = run(*arguments)
    assert status == python.returncode
    assert printed.partition(": ")[2] == python.stderr.partition(": ")[2]


def test_the_manual_shows_the_real_report(run):
    docs = Path(__file__).parents[2] / "docs"
    report = run(docs / "train.py")[2].replace(f"{docs}{os.sep}", "")
    assert f"```text\n{report}```" in (docs / "finding-a-nan.md").read_text("utf-8")
    assert f"train.py\n{report}```" in (docs.parent / "README.md").read_text("utf-8")


def test_help_and_wrong_calls(run):
    status, printed, _ = run("--help")
    assert status == 0
    assert "--trace-from" in printed
    assert run()[0] == 2
    assert run("--trace-from", "-1", "train.py")[0] == 2
