"""A spreadsheet's last row is often its totals, which would pass for data and outweigh the rest."""

import re
from collections.abc import Iterator

import numpy as np

from gradfit.data.tables.cells import Chunk, Parts, Words

_LABELLED = rb'(?im)^[ ",;|\t]*((?:grand )?totals?|sum):?[ "]*[,;|\t].*\d'
_LEAST_ROWS = 6  # with fewer, a row may equal the sum of the others by chance
_ROUNDING = 1e-3  # cells are saved as they are shown


def refuse_labelled_totals(name: str, last_block: bytes) -> None:
    above, _, last = last_block[-100_000:].rstrip(b' ",;|\t\r\n').rpartition(b"\n")
    if (match := re.match(_LABELLED, last)) and not re.search(_LABELLED, above):
        raise ValueError(f"{name}: the last line, {match[1].decode()!r}, is a row of totals; delete it")


def refusing_sums(chunks: Iterator[tuple[Chunk, Parts]]) -> Iterator[tuple[Chunk, Parts]]:
    """Pass a file's chunks on, and raise at the end if most of the last row's numbers are their columns' sums."""
    rows, sums = 0, np.zeros(())
    tail: list[np.ndarray] = []
    for chunk, parts in chunks:
        columns = [cells for _, cells in parts if isinstance(cells, np.ndarray)]
        with np.errstate(all="ignore"):
            sums = sums + [np.nansum(cells) if np.isnan(total := cells.sum()) else total for cells in columns]
        rows, tail = rows + chunk.rows, [*tail, *np.transpose([cells[-2:] for cells in columns])][-2:]
        yield chunk, parts
    if rows < _LEAST_ROWS or not tail:
        return
    if np.isnan(tail[-1]).any() or any(isinstance(cells, Words) and not cells.codes[-1] for _, cells in parts):
        return  # an incomplete row isn't fitted anyway
    previous, last = tail
    with np.errstate(all="ignore"):
        is_sum = np.isclose(sums - last, last, _ROUNDING, 0) & (abs(last) > 1)
        is_sum &= ~np.isclose(2 * previous, last, 0.01, 0)  # in a column that doubles, every row is near the sum
    if is_sum.sum() >= max(2, len(last) / 2):
        raise ValueError(f"{chunk.place(chunk.rows - 1)} holds the sums of the rows above; delete this row of totals")
