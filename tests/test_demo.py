"""The demo shows what it claims."""

from examples import denoise
from safeops._engine.fusion import kernels, plans


def test_torch_turns_nan_and_safeops_halves_the_loss(tmp_path, capsys):
    picture = tmp_path / "picture.png"
    runs, noisy, denoised = denoise.main(["--steps", "150", "--picture", str(picture)])
    assert "sqrt" in runs["torch formula"].failure
    assert runs["safeops"].failure is None
    assert denoised < noisy / 2
    assert "on the fused path" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_without_a_compiler_it_says_so_and_runs_plain(tmp_path, capsys, monkeypatch):
    def no_compiler(*_):
        raise OSError("no compiler")

    monkeypatch.setattr(kernels, "_compile", no_compiler)
    monkeypatch.setattr(kernels, "_kernels", {})
    monkeypatch.setattr(plans, "_plans", {})
    runs, _, _ = denoise.main(["--steps", "3", "--picture", str(tmp_path / "picture.png")])
    assert len(runs["safeops"].losses) == 3
    assert "Running on the plain path instead." in capsys.readouterr().out
