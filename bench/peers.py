"""One adapter for each rival. Each takes X and y and returns theta, the intercept first."""

import importlib.util
import warnings
from functools import lru_cache

import jax
import jax.numpy as jnp
import numpy as np
import optax
import scipy.sparse.linalg
from sklearn.linear_model import LinearRegression, SGDRegressor


def theta_of(estimator):
    return np.append(estimator.intercept_, estimator.coef_)


_ones = lru_cache(1)(np.ones)


def normal_equation(X, y):
    """As fast as NumPy allows: no copy, no centring of the rows, no validation."""
    ones = _ones(len(y), X.dtype)
    X_mean, y_mean = ones @ X / len(y), y.mean()
    gram, moment = X.T @ X - len(y) * np.outer(X_mean, X_mean), y @ X - len(y) * y_mean * X_mean
    slopes = np.linalg.solve(gram, moment)
    return np.append(y_mean - X_mean @ slopes, slopes)


def intelex(X, y):
    from sklearnex.linear_model import LinearRegression

    return theta_of(LinearRegression().fit(X, y))


def scikit_learn(X, y, **options):
    return theta_of(LinearRegression(**options).fit(X, y))


def glum(X, y):
    from glum import GeneralizedLinearRegressor

    return theta_of(GeneralizedLinearRegressor(family="normal", alpha=0).fit(X, y))


def statsmodels(X, y):
    from statsmodels.api import OLS

    return OLS(y, with_ones(X)).fit().params


def sgd(X, y, epochs=5):
    with warnings.catch_warnings(action="ignore"):
        return theta_of(SGDRegressor(penalty=None, max_iter=epochs, tol=None, random_state=0).fit(X, y))


def lsqr(X, y, tol=1e-11):
    """With the columns scaled by hand."""
    norms = np.sqrt((X * X).sum(axis=0) if scipy.sparse.issparse(X) else np.einsum("ij,ij->j", X, X))
    scale = 1 / np.append(len(y) ** 0.5, np.where(norms > 0, norms, 1))
    design = scipy.sparse.linalg.LinearOperator(
        (len(y), len(scale)),
        matvec=lambda v: v[0] * scale[0] + X @ (v * scale)[1:].astype(X.dtype),
        rmatvec=lambda r: np.append(r.sum(), r.astype(X.dtype) @ X) * scale,
        dtype=np.float64,
    )
    return scipy.sparse.linalg.lsqr(design, y, atol=tol, btol=tol, iter_lim=150)[0] * scale


def lineax(X, y):
    import lineax

    with jax.enable_x64(True):
        operator = lineax.MatrixLinearOperator(jnp.asarray(with_ones(X)))
        return np.asarray(lineax.linear_solve(operator, jnp.asarray(y, jnp.float64), lineax.QR()).value)


@jax.jit
def textbook_loop(X, y, rate, steps):
    """Gradient descent over the rows, as one would write it by hand with optax."""
    optimizer = optax.sgd(rate)

    def step(_, carry):
        theta, state = carry
        gradient = jax.grad(lambda theta: jnp.mean((theta[0] + X @ theta[1:] - y) ** 2) / 2)(theta)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(theta, updates), state

    theta = jnp.zeros(X.shape[1] + 1, X.dtype)
    return jax.lax.fori_loop(0, steps, step, (theta, optimizer.init(theta)))[0]


def optax_loop(X, y):
    """30 steps at a rate that suits independent columns."""
    with jax.enable_x64(True):
        return np.asarray(textbook_loop(X, y, 0.9, 30))


def with_ones(X):
    return np.column_stack([np.ones(len(X)), X])


FAST = {"NumPy normal equation": normal_equation}
if importlib.util.find_spec("sklearnex"):
    FAST["scikit-learn-intelex"] = intelex
SLOW = {
    "scikit-learn": scikit_learn,
    "glum": glum,
    "statsmodels": statsmodels,
    "SGDRegressor": sgd,
    "LSQR": lsqr,
    "Lineax": lineax,
    "optax loop": optax_loop,
}
