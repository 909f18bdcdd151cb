"""Run a step again: on saved state, in float64, towards a limit, or with a fix in place."""
