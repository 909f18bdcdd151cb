"""Remember which recent torch call made each tensor, and from what.

Tensors are known by their storage, so views are looked through. Only the newest small storages are
kept alive; any other value can be read for as long as the program holds it.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, UntypedStorage

from ..torch_internals import is_plain, unobserved
from ..values import Place, map_nested, signed_peak, tensors_in
from .spelling import REVERSED, name_of

if TYPE_CHECKING:
    from .sites import Site

_CALLS_KEPT = 20_000
_BYTES_KEPT = 2**26
_LARGEST_KEPT = 2**22
_READERS_KEPT = 4
_SUSPECTS_KEPT = 8
_NEARBY = 48  # calls before a fault that its analysis may look at
_LONGEST_LIST = 256  # of arguments; a longer one is data

# Where these take their `dim`, which `keepdim` follows.
_DIM_POSITIONS = dict.fromkeys(("sum", "mean", "std", "var", "softmax", "log_softmax"), 1)
_DIM_POSITIONS |= {"norm": 2, "cosine_similarity": 2, "normalize": 2}
_KEYWORD_OPERANDS = ("input", "other", "exponent", "min")


class Ref(NamedTuple):
    """A tensor as one call saw it."""

    storage: weakref.ref[UntypedStorage]
    place: Place
    maker: Call | None
    requires_grad: bool
    live: Tensor | None  # the tensor itself, while a fix is tried


class Call:
    """One call of a torch function. Its tensors are given as `Ref`s once it has returned."""

    def __init__(self, func: Any) -> None:
        self.func = func
        self.spelling: str = getattr(func, "__name__", "")
        self.name = name_of(self.spelling)
        self.location: Site | None = None  # of its first operator
        self.site: Site | None = None  # the same, unless it only makes views
        self.args: tuple[Any, ...] = ()
        self.kwargs: dict[str, Any] = {}
        self.outputs: list[Ref] = []
        self.readers: list[Call] = []
        self.written: list[Tensor] = []  # while it runs
        self.can_rerun = True
        self.is_suspect = False
        self.ordinal = 0  # among the calls of its function on its line
        self.peak = 0.0  # the largest finite element of its results, with its sign
        self.gradient_peak = 0.0  # the size of the largest in its backward pass

    @property
    def operands(self) -> tuple[Any, ...]:
        """The arguments in the order of the formula: `1 - x` has (1, x)."""
        named = (self.kwargs[name] for name in _KEYWORD_OPERANDS if name in self.kwargs)
        return self.args[::-1] if self.spelling in REVERSED else (*self.args, *named)

    def options(self) -> dict[str, Any]:
        """A reduction's `dim` and `keepdim`, and a norm's `p` or a variance's `correction`."""
        if (position := _DIM_POSITIONS.get(self.name)) is None:
            return {}
        args, kwargs = dict(enumerate(self.args)), self.kwargs
        dim = args.get(position, kwargs.get("dim", kwargs.get("axis")))
        if dim is None or type(dim) is bool:
            dim = 1 if self.name in ("cosine_similarity", "normalize") else None
        is_variance = self.name in ("std", "var")
        keepdim = args.get(position + 1 + is_variance, kwargs.get("keepdim")) is True
        options = {"dim": dim, "keepdim": keepdim}
        if self.name == "norm":
            p = args.get(1, kwargs.get("p", kwargs.get("ord")))
            options["p"] = 2 if p in ("fro", None) else p
        if is_variance:
            correction = kwargs.get("correction", kwargs.get("unbiased", args.get(2)))
            options["correction"] = 1 if correction is None else int(correction)
        return options

    def line(self) -> object:
        """What the calls of one function on one line share."""
        return self.site and self.site.callsite, self.name

    def needs_grad(self) -> bool:
        return any(ref.requires_grad for ref in self.outputs)

    def inputs(self) -> list[Ref]:
        found: list[Ref] = []
        map_refs(found.append, [self.args, list(self.kwargs.values())])
        return found

    def ancestors(self) -> list[Call]:
        """This call and the nearest ones that led to it."""
        return _nearest(self, lambda call: (ref.maker for ref in call.inputs()))

    def descendants(self) -> list[Call]:
        """This call and the nearest ones that its result went into."""
        return _nearest(self, lambda call: iter(call.readers))


def _nearest(start: Call, neighbours: Callable[[Call], Iterator[Call | None]]) -> list[Call]:
    found = [start]
    for call in found:  # grows as it is read
        for other in neighbours(call):
            if other is not None and other not in found and len(found) < _NEARBY:
                found.append(other)
    return found


map_refs = functools.partial(map_nested, Ref)


class Lineage:
    def __init__(self, keeps_tensors: bool = False) -> None:
        self._keeps_tensors = keeps_tensors
        self._makers: weakref.WeakKeyDictionary[UntypedStorage, Call]
        self._makers = weakref.WeakKeyDictionary()
        self.calls: deque[Call] = deque()
        self._in_this_pass = 0
        self._counts: Counter[object] = Counter()
        self._held: deque[tuple[UntypedStorage, int]] = deque()
        self._held_bytes = 0
        self._held_for_suspects: deque[list[object]] = deque(maxlen=_SUSPECTS_KEPT)

    def ref(self, tensor: Tensor) -> Ref | None:
        if not is_plain(tensor):
            return None
        storage = tensor.untyped_storage()
        if (maker := self._makers.get(storage)) is None:
            self._hold(storage)
        live = tensor if self._keeps_tensors else None
        return Ref(weakref.ref(storage), Place.of(tensor), maker, tensor.requires_grad, live)

    def is_intact(self, ref: Ref) -> bool:
        storage = ref.storage()
        return storage is not None and self._makers.get(storage) is ref.maker

    def stored(self, ref: Ref) -> Tensor | None:
        """The values, unless they have been freed or overwritten."""
        storage = ref.storage()
        return ref.place.view(storage) if storage is not None and self.is_intact(ref) else None

    def note_arguments(self, call: Call, args: Any, kwargs: dict[str, Any]) -> None:
        def convert(value: Any) -> Any:
            if type(value) in (list, tuple) and len(value) <= _LONGEST_LIST:
                return type(value)(map(convert, value))
            if type(value) in (list, tuple) and isinstance(value[-1], Tensor):
                call.can_rerun = False  # but the end of a long loop can be followed back
                return convert(value[-_LONGEST_LIST:])
            if isinstance(value, Tensor) and (ref := self.ref(value)):
                return ref
            if isinstance(value, Tensor | list | tuple) or hasattr(value, "__array_interface__"):
                call.can_rerun = False
                return None
            return value

        call.args = convert(tuple(args)) or ()
        call.kwargs = {name: convert(value) for name, value in kwargs.items()}

    def note_result(self, call: Call, result: Any) -> None:
        """Record a call whose arguments have been noted."""
        for ref in call.inputs():
            if ref.maker and len(readers := ref.maker.readers) < _READERS_KEPT:
                readers.append(call)
        results = [x for x in tensors_in([result]) or call.written if is_plain(x)]
        for tensor in results:
            storage = tensor.untyped_storage()
            self._makers[storage] = call
            self._hold(storage)
            call.outputs += filter(None, [self.ref(tensor)])
        if not self._keeps_tensors and "empty" not in call.name:
            with unobserved():
                call.peak = signed_peak(results)
        call.written = []
        if call.is_suspect:
            refs = (ref for near in call.ancestors() for ref in (*near.inputs(), *near.outputs))
            self._held_for_suspects.append([ref.storage() for ref in refs])
        call.ordinal = self._counts[call.line()]
        self._counts[call.line()] += 1
        self.calls.append(call)
        self._in_this_pass += 1
        self._forget_all_but(_CALLS_KEPT)

    def end_pass(self) -> None:
        """Forget what came before the backward pass that has just ended, and its forward pass."""
        self._forget_all_but(self._in_this_pass)
        self._in_this_pass = 0

    def release_values(self) -> None:
        self._held.clear()
        self._held_bytes = 0
        self._held_for_suspects.clear()

    def _forget_all_but(self, count: int) -> None:
        while len(self.calls) > count:
            call = self.calls.popleft()
            call.args, call.kwargs, call.readers, call.outputs = (), {}, [], []
            call.can_rerun = False

    def _hold(self, storage: UntypedStorage) -> None:
        if (size := max(storage.nbytes(), _BYTES_KEPT // _CALLS_KEPT)) <= _LARGEST_KEPT:
            self._held.append((storage, size))
            self._held_bytes += size
            while self._held_bytes > _BYTES_KEPT:
                self._held_bytes -= self._held.popleft()[1]
