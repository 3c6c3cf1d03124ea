"""Files and data frames, read as batches of numbers. polars and pyarrow load only for the files that need them."""

from gradfit.data.tables.formats import is_table
from gradfit.data.tables.prediction import read_features
from gradfit.data.tables.table import Table

__all__ = ["Table", "is_table", "read_features"]
