"""The form of a piece of advice."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Entry:
    """What to do about one formula, for some kinds of fault.

    Attributes:
        when: The kinds of fault that it is for.
        text: The advice. It may use the verdict's facts, and `{formula}` and `{fix}`.
        fix: What `verify` tries: an expression in the formula's names that replaces the formula,
            "log_space", or a dtype to run the step in. The reductions' `dim`, `p` and `correction`
            are names too, and so are the outermost call's `args` and `kwargs`.
        formulas: One of these must be computed around the operator at fault.
        ops: The operator at fault must be one of these.
        first: The call that first lost precision, or grew huge, must be one of these.
        dtypes: That must have happened in one of these dtypes.
        before: One of these must soon be applied to the result of the operator at fault.
        inside: This Python code of torch's must have called the operator.
        reaches_back: The formula may come some calls after the fault or the loss of precision.
        needs_limit: The fix is right only where the step has a limit that agrees with it.
    """

    name: str
    when: tuple[str, ...]
    text: str = "for {formula}, use {fix}"
    _: KW_ONLY
    fix: str | None = None
    formulas: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    first: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    before: tuple[str, ...] = ()
    inside: str = ""
    reaches_back: bool = False
    needs_limit: bool = False
