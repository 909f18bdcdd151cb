"""Each takes a function and example tensors, and returns what a deployed model would run."""

import io

import pytest
import torch


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def need_torchscript():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")


def _any_size(examples):
    return (tuple(dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in examples),)


def _session(model, names=None):
    session = pytest.importorskip("onnxruntime").InferenceSession(model)
    used = [x.name for x in session.get_inputs()]

    def run(*tensors):
        given = zip(names or used, tensors, strict=True)
        results = session.run(None, {name: x.numpy() for name, x in given if name in used})
        return tuple(map(torch.from_numpy, results)) if results[1:] else torch.tensor(results[0])

    return run


def export(function, examples):
    program = torch.export.export(Model(function), examples, dynamic_shapes=_any_size(examples))
    return program.module()


def onnx(function, examples):
    pytest.importorskip("onnxscript")
    model, sizes = Model(function).eval(), _any_size(examples)
    program = torch.onnx.export(model, examples, dynamic_shapes=sizes, dynamo=True, verbose=False)
    return _session(program.model_proto.SerializeToString())


def onnx_by_tracing(function, examples, *, any_size=True):
    pytest.importorskip("onnx")
    need_torchscript()
    file, axes = io.BytesIO(), {f"x{i}": list(range(x.ndim)) for i, x in enumerate(examples)}
    names, axes = list(axes), axes if any_size else None
    torch.onnx.export(
        Model(function), examples, file, input_names=names, dynamic_axes=axes, dynamo=False
    )
    return _session(file.getvalue(), names)


def trace(function, examples):
    need_torchscript()
    file = io.BytesIO()
    with torch.no_grad():
        torch.jit.save(torch.jit.trace(Model(function), examples, check_trace=False), file)
    file.seek(0)
    return torch.jit.load(file)


def fx(function, examples):
    traced = torch.fx.symbolic_trace(lambda xs: function(*(xs[i] for i in range(len(examples)))))
    return lambda *tensors: traced(tensors)
