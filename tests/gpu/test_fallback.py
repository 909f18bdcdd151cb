"""In the default mode, a kernel that fails costs one attempt and one warning, and nothing else."""

import importlib.util
import io
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import safeops as so
from safeops._engine import compat
from safeops._engine.fusion import kernels, policy, toolchain

from ..paths import is_fused

pytestmark = pytest.mark.xdist_group("fallback")
SUBNORMAL = 2.0**-140


@pytest.fixture(autouse=True)
def _default_mode(gpu, monkeypatch):
    monkeypatch.setattr(policy, "FREQUENT", 1)
    with so.set_fusion("auto"):
        yield


@pytest.fixture
def tamper(monkeypatch):
    """`tamper(change)` replaces each new kernel by `change(run, request)`. It lists them."""

    def install(change):
        attempts, build = [], kernels._build_in_any_cache

        def built(op, request, strict):
            attempts.append(request)
            run, *rest = build(op, request, strict)
            return change(run, request), *rest

        monkeypatch.setattr(kernels, "_build_in_any_cache", built)
        return attempts

    return install


def root_is_fused(device, length=3):
    x = torch.tensor([4.0, 0.0, *[SUBNORMAL] * length], device=device, requires_grad=True)
    value = so.safe_sqrt(x)
    assert value.tolist() == [2, 0, *[2.0**-70] * length]
    slopes = torch.autograd.grad(value, x, torch.ones_like(x))[0]
    assert slopes.tolist() == [0.25, 0, *[2.0**69] * length]
    return is_fused(value)


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return [str(w.message) for w in caught if "safeops" in str(w.message)]


def fail(error):
    def raises(*_):
        raise error

    return raises


def flushing(run, request):
    def flushed(x):
        return x.where(x.abs() > 2e-38, 0)

    return lambda arguments: run([flushed(arguments[0]), *arguments[1:]])


FAULTS = {
    "no C compiler": (fail(RuntimeError("Failed to find C compiler")), "compile.*C compiler"),
    "no launch": (lambda *_: fail(RuntimeError("no kernel image")), "run.*no kernel image"),
    "flushed subnormals": (flushing, "gave 0.0 where the unfused call gives"),
}


def test_it_fuses_with_no_setting_and_no_warning(device):
    assert warnings_of(lambda: root_is_fused(device)) == []
    assert root_is_fused(device)


@pytest.mark.parametrize("name", FAULTS)
def test_one_attempt_and_one_warning(name, tamper, device):
    change, cause = FAULTS[name]
    attempts = tamper(change)
    with pytest.warns(UserWarning, match=f"safe_sqrt: could not .*{cause}") as caught:
        assert not any(root_is_fused(device, length) for length in (3, 3, 4, 5))
    assert (len(caught), len(attempts)) == (1, 1)
    with so.set_fusion("on"), pytest.raises(RuntimeError, match=cause):
        root_is_fused(device)


@pytest.mark.parametrize("name", FAULTS)
def test_a_backward_kernel_alone_may_fail(name, tamper, device):
    attempts = tamper(lambda run, asked: FAULTS[name][0](run, asked) if asked.wanted else run)
    assert len(warnings_of(lambda: [root_is_fused(device, n) for n in (3, 3, 4)])) == 1
    assert root_is_fused(device)
    assert len(attempts) == 2


def test_a_wrong_reduction_is_caught(tamper, device):
    tamper(lambda run, _: lambda arguments: [x * 1.01 for x in run(arguments)])
    with pytest.warns(UserWarning, match="ProbeError"):
        assert so.safe_mean(torch.ones(3, 9, device=device), -1).tolist() == [1, 1, 1]


def test_a_missing_tool_is_met_and_told_once_for_all_operators(tamper, device):
    attempts = tamper(FAULTS["no C compiler"][0])
    x = torch.ones(3, device=device)
    assert len(warnings_of(lambda: (so.safe_sqrt(x), so.safe_log(x), so.safe_norm(x)))) == 1
    assert len(attempts) == 1


def test_a_formula_that_does_not_compile_is_tried_at_one_size(tamper, device):
    attempts = tamper(fail(RuntimeError("no lowering")))
    with pytest.warns(UserWarning, match="no lowering"):
        for length in 3, 9000:
            so.safe_norm(torch.ones(2, length, device=device), dim=1)
        so.safe_log(torch.ones(3, device=device))
    assert len(attempts) == 2


def test_a_small_call_is_fused_once_it_is_frequent(tamper, device, monkeypatch):
    attempts = tamper(lambda run, _: run)
    monkeypatch.setattr(policy, "FREQUENT", 4)
    assert [root_is_fused(device, n) for n in (3, 4, 3)] == [False] * 3 and not attempts
    assert [root_is_fused(device, n) for n in (5, 3)] == [True] * 2
    assert not is_fused(so.safe_log(torch.ones(3, device=device, requires_grad=True)))


def test_a_large_or_deterministic_call_is_fused_at_once(device, monkeypatch):
    monkeypatch.setattr(policy, "FREQUENT", 1000)
    column = torch.ones(2048, 1, device=device, requires_grad=True)
    assert is_fused(so.safe_mul(column, column.T))
    assert not is_fused(so.safe_mul(column, column.T[:, 1:]))
    torch.use_deterministic_algorithms(True)
    try:
        assert root_is_fused(device)
    finally:
        torch.use_deterministic_algorithms(False)


def test_warnings_as_errors_stop_nothing(tamper, device):
    tamper(FAULTS["no C compiler"][0])
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        assert not root_is_fused(device)
    assert "C compiler" in str(shown[0].message)


def _failing_while(errors):
    def change(run, request):
        return lambda arguments: fail(errors[0])() if errors else run(arguments)

    return change


def test_a_later_launch_may_fail(tamper, device):
    errors = []
    tamper(_failing_while(errors))
    assert root_is_fused(device)
    errors.append(RuntimeError("invalid argument"))
    assert len(warnings_of(lambda: [root_is_fused(device) for _ in range(3)])) == 1


def test_running_out_of_memory_is_no_failure(tamper, device):
    errors = [torch.OutOfMemoryError("CUDA out of memory")]
    tamper(_failing_while(errors))
    with warnings.catch_warnings(record=True) as caught:
        assert not root_is_fused(device)
        error = errors.pop()
        assert root_is_fused(device)
        errors.append(error)
        with pytest.raises(torch.OutOfMemoryError):
            root_is_fused(device)
        errors.pop()
        assert root_is_fused(device)
    assert not [w for w in caught if "safeops" in str(w.message)]


def test_nothing_compiles_during_graph_capture(tamper, device, monkeypatch):
    attempts = tamper(lambda run, _: run)
    with monkeypatch.context() as patch:
        patch.setattr(compat, "is_capturing_cuda_graph", lambda: True)
        assert not root_is_fused(device)
    assert not attempts
    assert root_is_fused(device)
    monkeypatch.setattr(compat, "is_capturing_cuda_graph", lambda: True)
    assert root_is_fused(device, length=4)


@pytest.mark.parametrize(
    ("major", "triton", "dtype", "cause"),
    [
        (7, True, torch.bfloat16, "bfloat16 kernels need"),
        (6, True, torch.float32, "compute capability 7.0"),
        (9, False, torch.float32, "Triton is not installed"),
    ],
)
def test_a_gpu_that_cannot_have_the_kernel(major, triton, dtype, cause, device, monkeypatch):
    check = toolchain.check_support
    monkeypatch.setattr(
        toolchain, "check_support", lambda _, kinds: check(torch.device("cuda"), kinds)
    )
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(major=major)
    )
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: triton)
    with pytest.warns(UserWarning, match=cause):
        assert so.safe_sqrt(torch.full((2,), 4, dtype=dtype, device=device)).tolist() == [2, 2]


def test_an_old_torch(device, monkeypatch):
    monkeypatch.setattr(compat, "CAN_FUSE", False)
    with pytest.warns(UserWarning, match="needs torch 2.11"):
        assert not root_is_fused(device)


def test_threads_share_one_attempt(tamper, device):
    attempts = tamper(FAULTS["flushed subnormals"][0])
    with ThreadPoolExecutor(4) as pool:
        told = warnings_of(lambda: list(pool.map(root_is_fused, [device] * 8, range(1, 9))))
    assert (len(told), len(attempts)) == (1, 1)


def test_a_compiled_function_runs_while_a_kernel_is_traced(device, monkeypatch):
    from safeops._engine.fusion import compiler

    theirs, found, formulas = (
        torch.compile(lambda x: x + 1, backend="eager"),
        [],
        compiler._formulas,
    )
    theirs(torch.zeros(()))

    def meanwhile(*arguments):
        with ThreadPoolExecutor(1) as pool:
            found.append(pool.submit(lambda: theirs(torch.zeros(())).item()).result())
        return formulas(*arguments)

    monkeypatch.setattr(compiler, "_formulas", meanwhile)
    assert root_is_fused(device)
    assert found == [1, 1]


def test_it_waits_for_no_compile_in_another_thread(device):
    started, done = threading.Event(), threading.Event()

    def slow_backend(graph, examples):
        started.set()
        done.wait(60)
        return graph

    with ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(torch.compile(lambda x: x * 2, backend=slow_backend), torch.ones(()))
        started.wait(60)
        try:
            assert warnings_of(lambda: root_is_fused(device)) == []
            assert not root_is_fused(device)
        finally:
            done.set()
    assert theirs.result() == 2
    assert root_is_fused(device)


def test_a_long_wait_is_explained_once(device, monkeypatch):
    screen, compile_ = io.StringIO(), kernels._compile
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(kernels, "_NOTICE_AFTER", 0)
    monkeypatch.setattr(kernels, "_compile", lambda *xs: time.sleep(0.6) or compile_(*xs))
    assert root_is_fused(device)
    assert screen.getvalue().count("safeops is compiling") == screen.getvalue().count("\n") == 1


def test_a_probe_leaves_the_random_numbers_alone(device):
    generator = torch.cuda if device == "cuda" else torch
    x = torch.ones(3, 9, device=device, requires_grad=True)
    state = generator.get_rng_state()
    so.safe_logsumexp(x, -1).sum().backward()
    assert torch.equal(generator.get_rng_state(), state)
