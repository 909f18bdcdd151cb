"""`python -m safeops` runs a program as Python would."""

import atexit
import functools
import os
import subprocess
import sys
import textwrap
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
        last = []
        monkeypatch.setattr(atexit, "register", lambda *call: last.append(functools.partial(*call)))
        try:
            status = main()
        except SystemExit as stop:
            status = stop.code
        sys.modules.pop("neighbour", None)
        for call in last[:1]:
            call()
        return status, *capsys.readouterr()

    return run


def command(*arguments, **options):
    line, root = [sys.executable, "-m", "safeops", *arguments], Path(__file__).parents[2]
    return subprocess.run(line, capture_output=True, text=True, cwd=root, **options)


@pytest.mark.exhaustive
def test_a_fault_is_printed_and_the_status_is_1(script):
    done = command(script, "1", "--help")
    assert (done.returncode, done.stdout) == (1, "__main__ ['1', '--help']\n")
    assert "safeops: sqrt makes inf in the backward pass, in step 2\n" in done.stderr
    assert f"at {script}:8" in done.stderr
    assert "Traceback" not in done.stderr


def test_torch_is_left_for_the_program_to_import_and_threads_are_waited_for(script):
    script.write_text(
        "import atexit, importlib.util, os, sys, threading, time\n"
        "assert importlib.util.find_spec('torch') and 'torch' not in sys.modules\n"
        "os.environ['OMP_NUM_THREADS'] = '2'\n"
        "import safeops, torch\n"
        "print(torch.get_num_threads(), safeops.safe_sqrt(torch.zeros(())).item())\n"
        "atexit.register(print, 'goodbye', file=sys.stderr)\n"
        "def train(x=torch.zeros(1, requires_grad=True)):\n"
        "    time.sleep(0.1), x.sqrt().backward(), torch.optim.SGD([x]).step()\n"
        "threading.Thread(target=train).start()\n"
    )
    done = command(script, env={**os.environ, "OMP_NUM_THREADS": "1"})
    assert (done.returncode, done.stdout) == (1, f"{min(2, os.cpu_count())} 0.0\n"), done.stderr
    assert "put safeops.detect in the thread that trains" in done.stderr
    assert done.stderr.endswith(
        "goodbye\nsafeops: checked 0 updates, skipped 0, and found a fault in step 0\n"
    )


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)", "raise KeyError"])
def test_a_program_cannot_hide_a_fault(run, script, ending):
    script.write_text(f"try:\n{textwrap.indent(TRAINING, '  ')}except Exception:\n  {ending}")
    status, _, printed = run(script, 1)
    assert (status, printed.count("safeops: sqrt makes inf")) == (1, 1)


def test_what_the_program_meets_itself_leaves_the_status_alone(run, script):
    script.write_text(
        "import contextlib, safeops as so\n"
        "with contextlib.suppress(so.NonFiniteError), so.detect():\n"
        f"{textwrap.indent(TRAINING, '  ')}"
        "with contextlib.suppress(so.NonFiniteError):\n"
        "  so.guard(x.sqrt)\n"
        "assert not so.explain(x.sqrt).ok and not so.audit(torch.sqrt, x).ok\n"
    )
    status, _, printed = run(script, 1)
    assert (status, printed.splitlines()[-1]) == (0, "safeops: checked 2 updates, skipped 0")


def test_skip_save_and_no_verify(run, script):
    saved = script.with_name("step.pt")
    status, _, printed = run("--skip", "--save", saved, "--no-verify", script, 1)
    assert (status, printed.count("fix (not tried)"), saved.exists()) == (0, 1, True)
    assert printed.endswith(
        f"saved in {saved}, for torch.load\nsafeops: checked 4 updates, skipped 2\n"
    )


def test_a_healthy_program_is_left_alone(run, script):
    printed = "__main__ ['0.1', '--', '-m']\n", "safeops: checked 4 updates, skipped 0\n"
    assert run(script, "0.1", "--", "-m") == (0, *printed)


def test_a_module_and_the_step_to_trace_from(run, script, monkeypatch):
    monkeypatch.chdir(script.parent)
    monkeypatch.delitem(sys.modules, "train", raising=False)  # the manual has one too
    status, printed, report = run("--trace-from", "none", "-m", "train", "1", "--trace-from")
    assert (status, printed) == (1, "__main__ ['1', '--trace-from']\n")
    assert "train.py:8" in report
    assert "train.py:8" in run("--trace-from", 2, "-m", "train", 1)[2]


def test_a_script_sees_what_it_would_under_python(run, script, monkeypatch):
    script.write_text("import sys; print(sys.argv, __file__, __spec__, sys.path[0])")
    monkeypatch.chdir(script.parent)
    python = subprocess.run([sys.executable, "train.py", "-h"], capture_output=True, text=True)
    assert run("train.py", "-h")[1] == python.stdout


def test_the_programs_own_status_and_traceback(run, script):
    script.write_text("raise SystemExit(7)")
    assert run(script)[:2] == (7, "")
    script.write_text("{}['key']")
    status, _, printed = run(script)
    assert status == 1
    assert printed.splitlines()[1] == f'  File "{script}", line 1, in <module>'
    assert printed.splitlines()[-2] == "KeyError: 'key'"


def test_it_says_so_when_there_was_nothing_to_check(run, script):
    script.write_text("pass")
    status, _, printed = run(script)
    assert status == 0
    assert "checked 0 updates, skipped 0; it saw no optimizer" in printed


@pytest.mark.parametrize("arguments", [["missing.py"], ["-m", "missing"]])
def test_a_missing_program_gets_pythons_own_answer(run, arguments):
    python = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    status, _, printed = run(*arguments)
    assert status == python.returncode
    assert printed.partition(": ")[2] == python.stderr.partition(": ")[2]


def test_the_readme_shows_the_real_report(run):
    docs = Path(__file__).parents[2] / "docs"
    report = run(docs / "train.py")[2].replace(f"{docs}{os.sep}", "")
    assert f"train.py\n{report}```" in (docs.parent / "README.md").read_text("utf-8")


def test_help_and_wrong_calls(run):
    status, printed, _ = run("--help")
    assert status == 0
    assert "--trace-from" in printed
    assert run()[0] == 2
    assert run("--trace-from", "-1", "train.py")[0] == 2
    assert run("--save", "no/such/folder.pt", "train.py")[0] == 2
