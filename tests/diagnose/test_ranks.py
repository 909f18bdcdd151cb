"""With several processes, all stop at the same update and none hangs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from safeops._diagnose import torch_internals

pytestmark = [
    pytest.mark.xdist_group("detect on two ranks"),
    pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked"),
    pytest.mark.parametrize("rank", [0, 1]),
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.diagnose.ranks", directory]
    subprocess.run(command, check=True, timeout=300, cwd=Path(__file__).parents[2])
    return directory


@pytest.fixture
def results(directory):
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("trace_from", [0, None])
class TestBothUnderDetect:
    def test_a_healthy_run_ends(self, results, rank, wrapper, trace_from):
        result = results[rank][f"{wrapper} None {trace_from}"]
        assert (result["report"], result["finite"]) == (None, True)

    @pytest.mark.parametrize(("fault", "op"), [("loss", "log"), ("gradient", "sqrt")])
    def test_one_ranks_fault_stops_both(self, results, rank, wrapper, trace_from, fault, op):
        result = results[rank][f"{wrapper} {fault} {trace_from}"]
        assert result["finite"]
        assert result["report"]["step"] == 2
        assert result["report"]["op"] == op
        assert result["report"]["text"].startswith("on rank 1: ")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
class TestOneRanksFault:
    def test_both_skip_the_update(self, results, rank, wrapper):
        without = results[rank][f"{wrapper} without"]
        assert results[rank][f"{wrapper} skipped"] == results[rank][f"{wrapper} buffer"] == without

    def test_each_saves_its_own_step(self, directory, rank, wrapper):
        saved = torch.load(directory / f"{wrapper}-{rank}.pt", weights_only=True)
        torch.manual_seed(2 + 10 * rank)
        torch.testing.assert_close(saved["inputs"], [torch.randn(3, 4)])
        assert saved["modules"]["model"]["gain"].numel() == (2 if wrapper == "ddp" else 1)

    def test_a_replay_that_fails_on_one_rank_leaves_none_waiting(self, results, rank, wrapper):
        report = results[rank][f"{wrapper} state"]["report"]
        assert (report["step"], report["op"]) == (2, None)
        assert "on rank 1: the loss is not finite" in report["text"]
        assert "it raised KeyError" in report["text"]


def test_under_ddp_the_fix_is_tried(results, rank):
    assert results[rank]["ddp gradient None"]["report"]["verified"]


def test_one_rank_alone_under_detect_starts_no_collective(results, rank):
    assert results[rank]["alone"] == results[rank]["ddp None None"]


def test_a_collective_runs_on_the_device_of_the_ranks_own_tensors(rank, monkeypatch):
    c10d = torch.distributed.distributed_c10d
    monkeypatch.setattr(c10d, "_get_object_coll_device", lambda: "cuda")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 7)
    assert torch_internals.collective_device(torch.device("cuda", rank)).index == rank
    assert torch_internals.collective_device(torch.device("cpu")) == torch.device("cuda", 7)
