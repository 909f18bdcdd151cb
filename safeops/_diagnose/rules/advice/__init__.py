"""What to do about each fault. The first rule that fits is given."""

from . import distributions, formulas, general, matrices, operators

RULES = (
    *distributions.RULES,
    *matrices.RULES,
    *formulas.RULES,
    *general.FIRST,
    *operators.RULES,
    *general.RULES,
)
