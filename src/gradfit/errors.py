"""What gradfit raises and warns of, and the stated limits past which it refuses. Bad input is a plain `ValueError`."""

MAX_COLUMNS = 20_000  # of a triangular factor, which takes 3.2 GB at this width
MAX_FALLBACK_COLUMNS = 10_000  # of a factor built where the matrix-free route would do, or for statistics
MAX_SAVED_COLUMNS = 1_000  # of a model saved with what prediction intervals need
MAX_DENSE_VALUES = 2**26  # of a sparse matrix that `verify` hands to your functions as a dense one, 0.5 GB
MAX_BATCHED_ROWS = 2 * 10**9  # in memory, whose places are 32-bit integers
MAX_FOLDS = 1_000  # each takes a factor of its own
MAX_LEVELS = 2_000  # of one text column
MAX_HISTORY_VALUES = 100_000_000  # kept points × parameters, 0.8 GB
MAX_LOADED_BYTES = 4 * 2**30  # of streamed rows held in memory for a method that revisits them
CROWDED = "holds integers too large and too close together for float64; subtract their minimum first"


class DivergenceError(ArithmeticError):
    """The cost grew without bound. `stable_rate` is the largest rate at which it would not have."""

    def __init__(self, message: str, stable_rate: float = float("nan")) -> None:
        super().__init__(message)
        self.stable_rate = stable_rate


class EmptyTableError(ValueError):
    """A table has a header and nothing else. That is a fault, unless other processes bring rows."""


class ConvergenceWarning(UserWarning):
    """The fit ended before the estimated error in theta was within `tol`."""


class RankWarning(UserWarning):
    """Some columns are constant or collinear, so their slopes are not unique."""


def are_crowded(low: float, high: float) -> bool:
    """Past 2^53 float64 rounds whole numbers. Whether the differences in this range would keep under 8 digits."""
    return abs(low) >= 2**53 and high - low < 1e8 * 2.0**-52 * abs(low)


def check_factor_size(rows: int, columns: int) -> None:
    if min(rows, columns) * columns > MAX_COLUMNS**2:
        raise ValueError(
            f"{columns:,} columns are too many to compress (the limit is {MAX_COLUMNS:,}); "
            "fit one array or sparse matrix of all the rows with method='auto' or 'cg', which need no factor"
        )
