"""Benchmark inputs, and reference answers that owe nothing to gradfit."""

import numpy as np
import scipy.linalg
import scipy.sparse


def dense(rows, features, kind="independent", seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, features))
    if kind in ("correlated", "ill-conditioned"):  # each column follows the one before it
        link = 0.9 if kind == "correlated" else 0.999
        for start in range(0, rows, 1000):
            block = X[start : start + 1000].T
            for j in range(1, features):
                block[j] = link * block[j - 1] + (1 - link**2) ** 0.5 * block[j]
    if kind == "offset":
        X += 100 * rng.random(features)
    X = {"float32": np.float32, "Fortran order": np.asfortranarray}.get(kind, np.asarray)(X)
    return X, 1 + X @ rng.standard_normal(features).astype(X.dtype) + rng.standard_normal(rows, X.dtype)


def sparse(rows, features, per_row=10, seed=0):
    """Column j is drawn with probability proportional to 1 / (j + 10)."""
    rng = np.random.default_rng(seed)
    popularity = 1 / (np.arange(features) + 10)
    columns = rng.choice(features, rows * per_row, p=popularity / popularity.sum()).astype(np.int32)
    starts = np.arange(rows + 1, dtype=np.int32) * per_row
    X = scipy.sparse.csr_array((rng.standard_normal(len(columns)), columns, starts), (rows, features))
    X.sum_duplicates()
    return X, 1 + X @ rng.standard_normal(features) + rng.standard_normal(rows)


def exact_theta(X, y):
    """The centred normal equation in float64, refined twice."""
    X_mean, y_mean = X.mean(axis=0, dtype=np.float64), y.mean(dtype=np.float64)
    size = max(2**23 // X.shape[1], 4096)

    def blocks():
        return ((X[i : i + size] - X_mean, y[i : i + size] - y_mean) for i in range(0, len(X), size))

    factor, slopes = scipy.linalg.cho_factor(sum(A.T @ A for A, _ in blocks())), np.zeros(X.shape[1])
    for _ in range(3):
        slopes += scipy.linalg.cho_solve(factor, sum((b - A @ slopes) @ A for A, b in blocks()))
    residual_mean = sum((b - A @ slopes).sum() for A, b in blocks()) / len(X)
    return np.append(y_mean - X_mean @ slopes + residual_mean, slopes)


def table(path, rows, features):
    """A CSV or Parquet file with a header, written a million rows at a time."""
    import polars as pl

    names, rng = [*(f"x{j}" for j in range(features)), "y"], np.random.default_rng(0)
    slopes = rng.standard_normal(features)

    def frames(*_):
        for start in range(0, rows, 10**6):
            X = rng.standard_normal((min(10**6, rows - start), features))
            yield pl.DataFrame(np.c_[X, 1 + X @ slopes + rng.standard_normal(len(X))], names, orient="row")

    source = pl.io.plugins.register_io_source(frames, schema=dict.fromkeys(names, pl.Float64))
    (source.sink_csv if path.suffix == ".csv" else source.sink_parquet)(path)
    return path
