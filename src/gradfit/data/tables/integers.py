"""Integers so large and so close together that float64 would round their differences away."""

import re
from collections import defaultdict

import numpy as np

from gradfit.data.tables.cells import Chunk
from gradfit.limits import CROWDED, are_crowded


class IntegerWatch:
    """Judges each column as a whole, since one chunk of a sorted column may be narrow where the column isn't."""

    def __init__(self) -> None:
        self._ends: dict[str, tuple[float, float]] = {}
        self._integers: dict[str, set[int]] = defaultdict(set)

    def see(self, name: str, values: np.ndarray, chunk: Chunk, column: int) -> None:
        if name in self._ends and not are_crowded(*self._ends[name]):
            return
        low, high = float(np.fmin.reduce(values)), float(np.fmax.reduce(values))
        if np.isnan(low):
            return
        ends = (low, high, *self._ends.get(name, ()))
        self._ends[name] = min(ends), max(ends)
        if are_crowded(*self._ends[name]) and len(self._integers[name]) < 2:  # one value alone has no differences
            texts = {str(cell).strip() for cell in chunk.stored(column)}
            self._integers[name].update(int(text) for text in texts if re.fullmatch(r"[-+]?\d+", text))

    def refuse_crowded(self) -> None:
        for name, integers in self._integers.items():
            if len(integers) > 1 and are_crowded(*self._ends[name]):
                raise ValueError(f"column {name!r} {CROWDED}, or name it in exclude")
