"""One record per operator, in files that mirror the package. Each file lists its `SPECS`."""

import importlib
import pkgutil

SPECS = [
    spec
    for module in pkgutil.iter_modules(__path__)
    for spec in getattr(importlib.import_module(f"{__name__}.{module.name}"), "SPECS", ())
]
BY_ID = {spec.id: spec for spec in SPECS}
