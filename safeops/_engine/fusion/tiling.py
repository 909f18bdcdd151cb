"""Sorts a call's sizes into a few buckets, for each of which Inductor picks a fitting tiling."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

UNBOUNDED = 2**62
#: Triton loads several elements at once only if it knows that sizes are multiples of this.
ALIGNMENT = 16
#: The longest axis that a GPU reduces in one go, if it is the innermost and if it is not. Up to
#: here a thread adds few enough terms in sequence for float32; a longer axis is cut into chunks.
LONGEST_ROW, LONGEST_COLUMN = 8192, 128
ROW_CHUNK = 2048
#: From here on an index may not fit in 32 bits, once chunks are padded.
HUGE = 2**30
#: Below this many elements a GPU is done before the host has made its next call.
LARGE = 2**22

# More partial sums than this take too long for one block of threads.
_MANY = 16384
# Inductor reads along rows, without trying other tilings, if it expects about so many of them.
_ROWS = 503
# Innermost last. Their product has a 32-bit index.
_CPU_HINTS = (5, 7, 11, 1021, 2053)
_ONE_BLOCK_HINT = 2**20 + 7
MAX_BLOCKS = len(_CPU_HINTS)


class Tile(NamedTuple):
    """The part of some rows that a block of threads takes at a time."""

    rows: int
    length: int
    warps: int


# By the longest row that each serves. For short rows Inductor's own choice is good.
_TILES = {16: None, 128: None, 1024: Tile(8, 256, 4), LONGEST_ROW: Tile(1, ROW_CHUNK, 2)}
_TILE_OF_A_SMALL_CALL = Tile(1, 512, 4)


class Bucket(NamedTuple):
    """The sizes of one block that a kernel serves, and the one that it is tuned for."""

    hint: int
    least: int = 2
    most: int = UNBOUNDED
    aligned: bool = False
    tile: Tile | None = None


def for_cpu(count: int) -> tuple[Bucket, ...]:
    hints = _CPU_HINTS[MAX_BLOCKS - count :] if count != 1 else (_ONE_BLOCK_HINT,)
    return tuple(map(Bucket, hints))


def for_gpu(sizes: Sequence[int], reduced: Collection[int], aligned: bool) -> tuple[Bucket, ...]:
    """`reduced` counts from the end. `aligned` says whether every row starts at such a multiple."""
    if not sizes:
        return ()
    outer = range(-len(sizes), -1)
    columns = {block: _column(sizes[block], block) for block in outer if block in reduced}
    kept = [block for block in outer if block not in reduced]
    # Equal hints would let the trace take two sizes for one.
    hints = dict(zip(kept, (2, 3, 5, 6), strict=False))
    # Wide loads and a close fit would save a small call nothing, so one kernel serves them all.
    least = _TILE_OF_A_SMALL_CALL.length if -1 in reduced else 1
    is_small = math.prod(sizes[:-1]) * max(sizes[-1], least) < LARGE
    aligned = aligned and not is_small
    if -1 in reduced:
        last = _row(sizes[-1], aligned, is_small, chunks=5 if columns else 61 if kept else 1021)
        rows = _ROWS if last.most <= LONGEST_ROW else 13
    else:
        last, rows = Bucket(1040 if outer else 2**20 + 16, aligned=aligned), _ROWS
    if kept and not columns:
        del hints[kept[-1]]
        hints[kept[-1]] = max(rows // math.prod(hints.values()), 9)
    if not last.aligned:
        last = last._replace(hint=last.hint - 1)
    return (*(columns.get(block) or Bucket(hints[block]) for block in outer), last)


def _row(size: int, aligned: bool, is_small: bool, chunks: int) -> Bucket:
    least = 2
    for most, tile in ({LONGEST_ROW: _TILE_OF_A_SMALL_CALL} if is_small else _TILES).items():
        if size <= most:
            return Bucket(most, least, most, aligned, tile)
        least = most + 1
    return Bucket(chunks * ROW_CHUNK, least, UNBOUNDED, aligned, _TILES[LONGEST_ROW])


def _column(size: int, block: int) -> Bucket:
    if size <= LONGEST_COLUMN:
        return Bucket(LONGEST_COLUMN + block, 2, LONGEST_COLUMN)
    hint = _ROWS if size <= _MANY else 32 * _MANY
    return Bucket(hint + block, LONGEST_COLUMN + 1)
