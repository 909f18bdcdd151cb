"""Fusion across processes: the disk cache, workers, and a missing compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from safeops._engine.compat import CAN_FUSE

pytestmark = pytest.mark.skipif(not CAN_FUSE, reason="this torch is too old to fuse")


def start(program, **variables):
    environment = {**os.environ, "SAFEOPS_FUSION": "on", **variables}
    command = [sys.executable, Path(__file__).with_name("child.py"), program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def output_of(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return out.strip() if process.returncode == 0 else err.strip().splitlines()[-1]


@pytest.mark.exhaustive
def test_the_disk_cache_is_shared_reused_and_survives_damage(tmp_path):
    def run():
        return start("root", TORCHINDUCTOR_CACHE_DIR=str(tmp_path))

    outputs = {output_of(process) for process in [run(), run()]}
    assert {"compiled"} <= outputs <= {"compiled", "from the cache"}
    assert output_of(run()) == "from the cache"

    (entry,) = (tmp_path / "safeops").glob("*.py")
    for damaged in entry.read_bytes()[:-9], entry.read_bytes().replace(b"sqrt()", b"exp()"):
        entry.write_bytes(damaged)
        assert [output_of(run()), output_of(run())] == ["compiled", "from the cache"]

    # Inductor mends the rest of its cache by itself.
    for pattern in ("fxgraph/*/*/*", "*/*.py", "*/*.main.so"):
        for file in tmp_path.glob(pattern):
            file.write_bytes(b"damaged")
    assert output_of(run()) == "compiled, with a warning"


def test_a_cache_that_cannot_be_written(tmp_path):
    # Permissions don't stop root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    output = output_of(start("root", TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "file" / "cache")))
    assert output == "compiled, with a warning"


def test_no_compiler(tmp_path):
    output = output_of(start("root", CXX="no-such-compiler", TORCHINDUCTOR_CACHE_DIR=str(tmp_path)))
    assert output.startswith("RuntimeError: safe_sqrt: could not compile")
    assert "C++ compiler" in output
    assert 'set_fusion("off")' in output


def test_a_bad_value_in_the_environment():
    output = output_of(start("root", SAFEOPS_FUSION="yes"))
    assert (
        "SAFEOPS_FUSION in the environment must be one of ('auto', 'on', 'off'), got 'yes'"
        in output
    )


@pytest.mark.exhaustive
def test_forked_and_spawned_workers():
    assert sorted(output_of(start("loader")).splitlines()) == ["fork 2", "spawn 2"]
