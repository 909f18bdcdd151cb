"""Remember where each bad element of each tensor came from."""

import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .sites import Site
from .values import bad_elements, fills_storage


class HugeInput(NamedTuple):
    """An input whose finite values are large enough to explain an overflow downstream."""

    magnitude: float
    description: str


@dataclass(eq=False)
class Origin:
    """The place where some NaN or inf values first appeared."""

    site: Site
    value: float  # the first of them
    dtype: torch.dtype
    evidence: list[str]
    is_deliberate: bool = False  # an infinite constant, as in an attention mask
    is_written_nan: bool = False  # came in as a Python number
    is_parameter: bool = False
    is_overflow: bool = False
    huge_input: HugeInput | None = None
    operand_makers: tuple[str, ...] = ()  # the operators that made the operands
    readers: list[str] = field(default_factory=list)  # the first aten operators that it went into
    number: int = 0  # counts from 1, in order of appearance


class Record:
    """What is known about one storage, and so about all views of it."""

    __slots__ = ("blame", "huge_input", "is_checked", "maker", "predates_step", "whole")

    def __init__(self, maker: str = "") -> None:
        self.maker = maker
        self.predates_step = not maker
        self.is_checked = bool(maker)
        # One origin for all bad elements, or each element's origin by number (0: none). An entry
        # counts only while its element is bad, so overwriting with good values needs no update.
        self.blame: Origin | Tensor | None = None
        self.huge_input: HugeInput | None = None
        self.whole: Tensor | None = None  # an input as the step got it, before any slicing


class Ledger:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._records: weakref.WeakKeyDictionary[torch.UntypedStorage, Record]
        self._records = weakref.WeakKeyDictionary()
        self._origins: list[Origin] = []

    def add(self, origin: Origin) -> Origin:
        self._origins.append(origin)
        origin.number = len(self._origins)
        return origin

    def record_of(self, tensor: Tensor, maker: str = "") -> Record:
        """The record of a strided tensor. A new one without `maker` is for an input of the step."""
        storage = tensor.untyped_storage()
        record = self._records.get(storage)
        if record is None:
            record = self._records[storage] = Record(maker)
            if not maker:
                record.whole = tensor
        return record

    def origins_in(self, tensor: Tensor, values: Tensor | None = None) -> dict[Origin, Tensor]:
        """A mask of the bad elements of `tensor` for each origin.

        If `tensor` has just been overwritten, `values` is a copy from before.
        """
        blame = self.record_of(tensor).blame
        if blame is None:
            return {}
        bad = bad_elements(tensor if values is None else values, self.limit)
        if isinstance(blame, Origin):
            return {blame: bad} if bad.any() else {}
        numbers = self.numbers(tensor) * bad
        return {self._origins[n - 1]: numbers == n for n in numbers.unique().tolist() if n}

    def assign(self, tensor: Tensor, claims: list[tuple[Origin, Tensor]]) -> None:
        """Give each mask's elements its origin. Where masks overlap, the later one counts."""
        record = self.record_of(tensor)
        if len(claims) == 1 and fills_storage(tensor):
            record.blame = claims[0][0]
            return
        # An expanded tensor can't be written to, so take one of its repeats.
        once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        numbers = self.numbers(tensor)[once]
        for origin, mask in claims:
            numbers.masked_fill_(mask[once], origin.number)

    def numbers(self, tensor: Tensor) -> Tensor:
        """The number of each element's origin, as a view that can be written to."""
        record = self.record_of(tensor)
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        blame = record.blame
        if not isinstance(blame, Tensor) or len(blame) != size:  # resized or reinterpreted
            number = blame.number if isinstance(blame, Origin) else 0
            blame = record.blame = tensor.new_full((size,), number, dtype=torch.int32)
        return blame.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
