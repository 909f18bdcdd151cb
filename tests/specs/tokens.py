from math import inf, log, nan

import numpy as np
import torch
from scipy import special

import safeops as so

from ..floats import largest
from .record import Edge, Wrong
from .row_record import RowSpec
from .softmax import exact_log_softmax


def _tokens(shape, generator):
    return (torch.randint(shape[-1], shape[:-1], generator=generator),)


def _picked(values, tokens):
    return np.take_along_axis(values, tokens[..., None], -1)[..., 0]


def gathered_log_softmax(x, tokens):
    return x.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def _wrong(dtype):
    """A log-probability is maximised, so its gradient points the other way than a loss's."""
    far = largest(dtype)
    return [Wrong(([[-far, far], [inf, 0], [-inf, 0]],), [[1, -1], [-1, 1], [1, -1]], ([0, 1, 0],))]


SPECS = [
    RowSpec(
        name="token_log_probs",
        call=so.token_log_probs,
        ranges=((-4, 4),),
        extras=_tokens,
        scipy=lambda x, tokens: _picked(special.log_softmax(x, -1), tokens),
        exact=lambda x, tokens: _picked(exact_log_softmax(x), tokens),
        edges=lambda dtype: [
            Edge(
                ([[0, -inf, 0], [nan, inf, 1]],),
                [-log(2), 0],
                ([[-0.5, 0, 0.5], [0, 0, 0]],),
                ([2, -100],),
            ),
            Edge(([[inf, 2], [-inf, 4]],), 0, (0,), ([0, 1],)),
            Edge(([[-inf, 2], [-inf, -inf]],), -inf, ([[1, -1], [0, 1]],), ([0, 1],)),
        ],
        wrong=_wrong,
        naive=gathered_log_softmax,
        idiom=lambda x, tokens: gathered_log_softmax(x, tokens.clamp_min(0)) * (tokens != -100),
        returns_float32=True,
    )
]
