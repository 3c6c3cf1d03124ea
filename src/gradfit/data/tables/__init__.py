"""Files and data frames, read as batches of numbers. polars and pyarrow load only for the files that need them.

The rest of gradfit uses only the names below. Start at table.py; frames.py and text.py are the formats.
"""

from gradfit.data.tables.arguments import (
    READING_OPTIONS,
    USUAL_READING,
    DecimalMark,
    Lines,
    Reading,
    as_names,
    for_prediction,
    holds_numbers,
    is_series,
    is_table,
    separate_names,
)
from gradfit.data.tables.cells import label
from gradfit.data.tables.table import Table, Unseen, read_as_written, read_features, without_advice_for_a_fit

__all__ = [
    "READING_OPTIONS",
    "USUAL_READING",
    "DecimalMark",
    "Lines",
    "Reading",
    "Table",
    "Unseen",
    "as_names",
    "for_prediction",
    "holds_numbers",
    "is_series",
    "is_table",
    "label",
    "read_as_written",
    "read_features",
    "separate_names",
    "without_advice_for_a_fit",
]
