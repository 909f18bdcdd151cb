"""`python -m safeops train.py` runs an unchanged program under `safeops.detect`."""

if __name__ == "__main__":
    import sys

    from ._diagnose.command import main

    # The package has left itself empty, so as not to import torch. The next import fills it.
    if "nn" not in vars(sys.modules["safeops"]):
        for name in [name for name in sys.modules if name.partition(".")[0] == "safeops"]:
            del sys.modules[name]
    raise SystemExit(main())
