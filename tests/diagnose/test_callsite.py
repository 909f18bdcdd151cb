import sys

import torch

import safeops as so
from safeops._diagnose.torch_internals import DispatchMode
from safeops._diagnose.trace.callsite import find_callsite

from .support import marked_line


class Callsites(DispatchMode):
    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.found.add(find_callsite(sys._getframe(1)))
        return func(*args, **(kwargs or {}))


def test_it_looks_through_torch():
    layer, x = torch.nn.Softmax(0), torch.ones(2)
    with Callsites() as callsites:
        layer(x)  # cause
    assert callsites.found == {(*marked_line(test_it_looks_through_torch), None)}


def test_it_names_the_public_function():
    x = torch.ones(2)
    with Callsites() as callsites:
        so.sqrt_diff_loss(x, x)  # cause
    assert callsites.found == {(*marked_line(test_it_names_the_public_function), "sqrt_diff_loss")}
