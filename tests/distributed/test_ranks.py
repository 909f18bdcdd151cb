"""`group=` and sharded tensors, with real processes on gloo over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

GROUPS = ["every_function_with_a_group_is_listed", "ddp", "fsdp2"]
RARER = ["ranks_may_take_different_paths", "clipping_sharded_gradients"]


@pytest.mark.parametrize(
    ("size", "checks"),
    [
        (2, [*GROUPS, "fusion_compile_and_no_rank_keeping_anything", "one_rank_may_watch"]),
        pytest.param(3, [*GROUPS, *RARER], marks=pytest.mark.exhaustive),
        pytest.param(2, ["sharded_tensors"], marks=pytest.mark.exhaustive),
    ],
    ids=["two ranks", "three ranks", "sharded tensors"],
)
def test_ranks_agree_with_one_process(size, checks, tmp_path):
    if checks == ["sharded_tensors"] and torch.__version__ < "2.13":
        pytest.skip("DTensor inputs are supported from torch 2.13")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = []
    for rank in range(size):
        arguments = [str(rank), str(size), tmp_path / "store", *checks]
        with (tmp_path / f"{rank}.log").open("w") as log:
            ranks.append(
                subprocess.Popen(
                    [sys.executable, "-m", "tests.distributed.ranks", *arguments],
                    cwd=Path(__file__).parents[2],
                    env={**os.environ, "GLOO_SOCKET_IFNAME": loopback},
                    stdout=log,
                    stderr=log,
                )
            )
    try:
        codes = [process.wait(timeout=400) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    for rank, code in enumerate(codes):
        log = (tmp_path / f"{rank}.log").read_text()
        assert code == 0, log
        assert set(checks) <= set(log.splitlines())
