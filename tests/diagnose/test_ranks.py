"""With several processes, all stop at the same update and none hangs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.xdist_group("detect on two ranks"),
    pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked"),
    pytest.mark.parametrize("rank", [0, 1]),
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "tests.diagnose.ranks", directory]
    subprocess.run(command, check=True, timeout=300, cwd=Path(__file__).parents[2])
    return [json.loads((directory / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@pytest.mark.parametrize("trace_from", [0, None])
class TestBothUnderDetect:
    def test_a_healthy_run_ends(self, results, rank, wrapper, trace_from):
        assert results[rank][f"{wrapper} None {trace_from}"] == {"report": None, "finite": True}

    @pytest.mark.parametrize(("fault", "op"), [("loss", "log"), ("gradient", "sqrt")])
    def test_one_ranks_fault_stops_both(self, results, rank, wrapper, trace_from, fault, op):
        result = results[rank][f"{wrapper} {fault} {trace_from}"]
        assert result["finite"]
        assert result["report"]["step"] == 2
        if trace_from is None:
            assert "trace_from=2" in result["report"]["text"]
        else:
            assert result["report"]["op"] == op
            assert result["report"]["text"].startswith("on rank 1: ")


def test_one_rank_alone_under_detect_starts_no_collective(results, rank):
    assert results[rank]["alone"] == {"report": None, "finite": True}
