"""Replace parts of torch for a while, where it has no hook."""

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Installation:
    """Stays in place for as long as any thread needs it."""

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self._install, self._undo = install, ExitStack()
        self._users, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._install(self._undo)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


def replace(undo: ExitStack, owner: object, name: str, value: object) -> None:
    if isinstance(owner, type) and name not in vars(owner):  # it is inherited
        undo.callback(delattr, owner, name)
    else:
        original = vars(owner)[name] if isinstance(owner, type) else getattr(owner, name)
        undo.callback(setattr, owner, name, original)
    setattr(owner, name, value)


class AfterImport:
    """Calls `callback` once the first of these modules has been imported, unless closed before."""

    def __init__(self, names: tuple[str, ...], callback: Callable[[], None]) -> None:
        self._names, self._callback = names, callback
        if any(name in sys.modules for name in names):
            callback()
        else:
            sys.meta_path.insert(0, self)

    def close(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            # Asking whether a module exists finds its spec too, so this waits for it to be run.
            loader: Any = spec.loader
            loader.exec_module = functools.partial(self._run, loader)
        return spec

    def _run(self, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        self.close()
        loader.exec_module(module)
        self._callback()
