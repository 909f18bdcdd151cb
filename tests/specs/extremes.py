from math import inf, nan

import numpy as np
import torch

import safeops as so

from .record import Edge
from .row_record import RowSpec, random_mask


def _record(name, sign):
    function, reduce, worst = getattr(so, f"masked_{name}"), getattr(torch, name), -sign * inf
    return RowSpec(
        name=f"masked_{name}",
        call=lambda x, mask: function(x, mask, -1),
        ranges=((-4, 4),),
        extras=random_mask,
        scipy=lambda x, mask: getattr(np.ma, name[1:])(np.ma.array(x, mask=~mask), -1).data,
        exact=lambda x, mask: getattr(np, name)(np.where(mask, x, worst), -1),
        edges=lambda dtype: [
            Edge(
                ([[2, nan, 2], [inf, 5, nan]],),
                [2, 0],
                ([[0.5, 0, 0.5], [0, 0, 0]],),
                ([[True, False, True], [False] * 3],),
            ),
            Edge(
                ([[worst, worst, worst], [-worst, 1, 1]],),
                [worst, -worst],
                ([[0.5, 0.5, 0], [1, 0, 0]],),
                ([[True, True, False]] * 2,),
            ),
        ],
        naive=lambda x, mask: reduce(x.masked_fill(~mask, worst), -1),
        idiom=lambda x, mask: torch.where(mask.any(-1), reduce(x.masked_fill(~mask, worst), -1), 0),
    )


SPECS = [_record("amax", 1), _record("amin", -1)]
