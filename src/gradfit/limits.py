"""Stated limits. Input past one is refused before memory runs out."""

MAX_COLUMNS = 20_000  # of a triangular factor, which takes 3.2 GB at this width
MAX_FALLBACK_COLUMNS = 10_000  # of a factor built where the matrix-free route would do, or for statistics
MAX_SAVED_COLUMNS = 1_000  # of a model saved with what prediction intervals need
MAX_VERIFIED_COLUMNS = 2_000  # since `verify` forms Hessians
MAX_LEVELS = 2_000  # of one text column
MAX_HISTORY_VALUES = 100_000_000  # kept points × parameters, 0.8 GB
MAX_LOADED_BYTES = 4 * 2**30  # of streamed rows held in memory for a method that revisits them
