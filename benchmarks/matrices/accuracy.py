"""Errors on the hard inputs of the tests, in float32."""

import math
from dataclasses import replace
from functools import partial

import torch

import safeops as so
from tests.matrices import hard_inputs
from tests.matrices.inputs import posterior
from tests.specs import BY_ID, SPECS

from .. import harness
from .peers import PEERS

FAILS_ABOVE = 1000
_PARTS = ("value", "gradient", "second derivative")


def _along_rotations(call):
    """The peers' gradients have a part that leaves the rotations, which no turn feels."""

    def projected(x):
        nearest = so.nearest_rotation(x.double())
        return x.detach() + (nearest - nearest.detach()).float()

    return lambda *matrices: call(*map(projected, matrices))


def _errors(spec):
    found = {part: {} for part in _PARTS}
    for name, hard in spec.hard(torch.float32).items():
        for what, _, _, ulp in spec.errors(hard, torch.float32):
            if what.startswith(("value", "gradient of 1e+00")):
                errors = found[what.split()[0]]
                errors[name] = max(errors.get(name, 0), ulp)
    if spec.name != "matrix_function":
        found["second derivative"] = dict(spec.second_errors(torch.float32))
    return found


def _specs():
    yield from (spec for spec in SPECS if spec.batched and not spec.variant)
    root = partial(so.matrix_function, fn=torch.sqrt)
    yield replace(BY_ID["safe_sqrtm"], name="matrix_function", call=root)
    for name in "safe_sqrtm", "safe_powm", "safe_logm":
        for kind, hard in hard_inputs.ill_conditioned(torch.float32).items():
            yield replace(BY_ID[name], variant=kind, hard=lambda _, k=kind, h=hard: {k: h})


def rows():
    for spec in _specs():
        others = {"torch": spec.naive, **PEERS.get(spec.name, {})}
        if spec.name in ("matrix_to_rotvec", "rotation_angle"):
            others = {name: _along_rotations(call) for name, call in others.items()}
        for code, call in {"safeops": spec.call, **others}.items():
            for part, errors in _errors(replace(spec, call=call)).items():
                for name, ulp in errors.items():
                    where = {"operator": spec.id, "code": code, "part": part, "input": name}
                    yield {**where, "ulp": f"{ulp:.3g}"}


def _cell(errors):
    good = [ulp for ulp in errors if ulp <= FAILS_ABOVE]
    worst = f"{max(good):.1f}" if good else "–"
    failed = len(errors) - len(good)
    return f"{worst}, **fails {failed} of {len(errors)}**" if failed else worst


def table(rows):
    errors = {}
    for row in rows:
        parts = errors.setdefault((row["operator"], row["code"]), {part: [] for part in _PARTS})
        parts[row["part"]].append(float(row["ulp"]))
    lines = [[f"`{op}`", code, *map(_cell, parts.values())] for (op, code), parts in errors.items()]
    return harness.markdown_table(["Operator", "Code", *map(str.capitalize, _PARTS)], lines)


def singular_rows():
    x = torch.linspace(0, 1, 100)
    kernel = (-0.5 * (x[:, None] - x).square()).exp()
    matrices = {"all ones": torch.ones(3, 3), "RBF kernel, 100 points": kernel}
    matrices |= {"that times 1e-6": kernel * 1e-6, "that times 1e6": kernel * 1e6}
    matrices["posterior of a Gaussian process"] = posterior(last=12)
    codes = {"`safe_cholesky`": so.safe_cholesky, "`torch.linalg`": torch.linalg.cholesky}
    codes["`linear_operator`"] = PEERS["safe_cholesky"]["linear_operator"]
    for name, a in matrices.items():
        yield {"matrix": name, **{code: f"{_residual(f, a):.2g}" for code, f in codes.items()}}


def _residual(cholesky, a):
    try:
        factor = cholesky(a).double()
    except RuntimeError:
        return math.nan
    return ((factor @ factor.mT - a).abs().max() / a.max()).item()
