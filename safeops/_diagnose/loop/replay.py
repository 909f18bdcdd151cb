"""Run a step that has failed again, under the tracer and apart from the other ranks."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..report import Report
from ..rerun.dry_run import Outcome, dry_run
from ..rerun.replay import Unavailable
from ..rerun.verify import verified_report
from ..rules.kinds import Verdict
from ..rules.suggest import suggest
from ..rules.wording import Diagnosis, in_step, wrap
from ..torch_internals import eagerly, with_function_modes
from ..trace.callsite import find_callsite
from ..trace.lineage import Lineage
from ..trace.sites import Site
from .history import History
from .nested import map_leaves
from .patches import replace
from .ranks import Lockstep, Ranks


class Replayed(NamedTuple):
    outcome: Outcome
    run: Callable[[], list[Tensor]]
    limit: float
    has_communicated: bool

    def obstacle(self) -> str:
        """Why it didn't show the fault."""
        if (error := self.outcome.error) is None:
            return "a replay of the step was fine"
        first_line = f"it raised {type(error).__name__}: {error}".partition("\n")[0]
        reason = error.args[0] if isinstance(error, Unavailable) and error.args else first_line
        return f"the step could not be replayed: {reason}"

    def verified(self, diagnosis: Diagnosis) -> Report:
        with _apart(Lockstep(None)):
            return verified_report(diagnosis, self.run, self.limit)


def replay(
    run: Callable[[], list[Tensor]],
    result: str = "the loss",
    limit: float = math.inf,
    history: History | None = None,
    ranks: Ranks | None = None,
) -> Replayed:
    """`dry_run`, with collectives only if all of `ranks` are here too."""
    with _apart(lockstep := Lockstep(ranks)):
        outcome = dry_run(run, result, limit, history=history)
    lockstep.leave()
    return Replayed(outcome, run, limit, lockstep.has_communicated)


@contextlib.contextmanager
def _apart(lockstep: Lockstep) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(eagerly())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(with_function_modes())
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # the step has given them
        replace(stack, DistributedDataParallel, "forward", _forward_alone)
        if Ranks.exist():
            stack.enter_context(lockstep)
        yield


def _forward_alone(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        args, kwargs = map_leaves((Tensor,), lambda x: x.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)


def unexplained(
    what: str,
    phase: str,
    obstacle: str,
    suggestion: str,
    step: int | None = None,
    growth: Verdict | None = None,
) -> Report:
    """All that is known of a fault whose line has not been found."""
    lines = [what + in_step(step), *wrap(obstacle)]
    if growth:
        site = Site(phase, "", "", find_callsite(), None, None)
        fix = suggest(site, [growth], Lineage())[0].text
        lines += wrap(f"cause: {growth.cause}; {growth.reason}") + wrap(f"fix (not tried): {fix}")
    return Report(
        ok=False,
        phase=phase,
        step=step,
        cause=growth.cause if growth else None,
        suggestion=f"{fix}; {suggestion}" if growth else suggestion,
        _text="\n  ".join([*lines, suggestion]),
    )
