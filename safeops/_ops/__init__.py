"""The maths of the operators, one file per family."""
