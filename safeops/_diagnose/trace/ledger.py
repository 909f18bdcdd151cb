"""Remember where each bad element of each tensor came from."""

import itertools
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..rules.domains import Reading
from ..values import Place, bad_elements, fills_storage
from .sites import Site

# A buffer that lives through a long run would otherwise keep an origin from every step.
_ORIGINS_BEFORE_PRUNING = 32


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
    is_overflow: bool = False
    is_remote: bool = False  # arrived through a collective
    is_unseen: bool = False  # made by a Function's own kernel
    first_use: Site | None = None  # the first operator that computed with the values
    meets_constant: bool = False  # made out of an infinite constant
    holder: str = ""  # for an input: "parameter", "buffer", "gradient" or "tensor"
    huge_input: HugeInput | None = None
    reading: Reading | None = None  # of the operand that has a domain
    number: int = 0  # counts from 1, in order of appearance


class Record:
    """What is known about one storage, and so about all views of it."""

    __slots__ = (
        "blame",
        "huge_input",
        "is_checked",
        "is_shared",
        "origins",
        "predates_step",
        "whole",
        "writer",
    )

    def __init__(self, is_made: bool) -> None:
        self.predates_step = not is_made
        self.is_checked = is_made
        self.is_shared = False  # with other ranks
        self.origins: dict[int, Origin] = {}  # those that `blame` has numbers of
        # One origin for all bad elements, or each element's origin by number (0: none). An entry
        # counts only while its element is bad, so overwriting with good values needs no update.
        self.blame: Origin | Tensor | None = None
        self.huge_input: HugeInput | None = None
        self.whole: Place | None = None  # an input as the step got it, before any slicing
        # A Function whose kernel may write here unseen, and the fault that it was given, if any.
        self.writer: tuple[Site, Origin | None] | None = None


class Ledger:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._records: weakref.WeakKeyDictionary[torch.UntypedStorage, Record]
        self._records = weakref.WeakKeyDictionary()
        self._numbers = itertools.count(1)

    def add(self, origin: Origin) -> Origin:
        origin.number = next(self._numbers)
        return origin

    def record_of(self, tensor: Tensor, is_made: bool = False) -> Record:
        """The record of a strided tensor. Unless `is_made`, a new one is an input's."""
        storage = tensor.untyped_storage()
        record = self._records.get(storage)
        if record is None:
            record = self._records[storage] = Record(is_made)
            if not is_made:
                record.whole = Place.of(tensor)
        return record

    def origins_in(self, tensor: Tensor, values: Tensor | None = None) -> dict[Origin, Tensor]:
        """A mask of the bad elements of `tensor` for each origin.

        If `tensor` has just been overwritten, `values` is a copy from before.
        """
        record = self.record_of(tensor)
        if (blame := record.blame) is None:
            return {}
        bad = bad_elements(tensor if values is None else values, self.limit)
        if isinstance(blame, Origin):
            return {blame: bad} if bad.any() else {}
        numbers = self.numbers(tensor) * bad
        return {record.origins[n]: numbers == n for n in numbers.unique().tolist() if n}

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
            record.origins[origin.number] = origin
        if len(record.origins) > _ORIGINS_BEFORE_PRUNING and isinstance(record.blame, Tensor):
            record.origins = {n: record.origins[n] for n in record.blame.unique().tolist() if n}

    def numbers(self, tensor: Tensor) -> Tensor:
        """The number of each element's origin, as a view that can be written to."""
        record = self.record_of(tensor)
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        blame = record.blame
        if not isinstance(blame, Tensor) or len(blame) != size:  # resized or reinterpreted
            number = blame.number if isinstance(blame, Origin) else 0
            record.origins = {number: blame} if isinstance(blame, Origin) else {}
            blame = record.blame = tensor.new_full((size,), number, dtype=torch.int32)
        return blame.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
