"""The maths of the losses, one file per family."""
