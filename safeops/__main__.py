"""`python -m safeops train.py` runs an unchanged program under `safeops.detect`."""

if __name__ == "__main__":
    from ._diagnose.command import main

    raise SystemExit(main())
