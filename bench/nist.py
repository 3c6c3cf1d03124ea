"""Correct digits on NIST's certified data sets. Needs GRADFIT_REFERENCE."""

import json
import os
import warnings
from pathlib import Path

import jax
import numpy as np
import scipy.linalg
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression

import gradfit
from bench.peers import theta_of, with_ones


def run(arguments):
    if "GRADFIT_REFERENCE" not in os.environ:
        print("nist: skipped; set GRADFIT_REFERENCE to the folder that holds nist/")
        return {}
    folder, coefficients, statistics = Path(os.environ["GRADFIT_REFERENCE"], "nist"), {}, {}
    for name, certified in json.loads((folder / "certified.json").read_text()).items():
        table = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
        y, X, intercept = table[:, 0], table[:, 1:], certified["intercept"]
        if certified.get("degree"):
            X = np.vander(X[:, 0], certified["degree"] + 1, increasing=True)[:, 1:]
        design, first, name = with_ones(X) if intercept else X, int(not intercept), name.replace("Wampler", "W")
        model = gradfit.fit(X, y, intercept=intercept)
        with warnings.catch_warnings(action="ignore"), jax.enable_x64(True):
            by_qr = sm.OLS(y, design).fit(method="qr")
            answers = {
                "**gradfit**": model.theta[first:],
                "scikit-learn": theta_of(LinearRegression(fit_intercept=intercept).fit(X, y))[first:],
                "statsmodels": sm.OLS(y, design).fit().params,
                "statsmodels, QR": by_qr.params,
                "SciPy `gelsy`": scipy.linalg.lstsq(design, y, lapack_driver="gelsy")[0],
                "`jnp.linalg.lstsq`": np.asarray(jax.numpy.linalg.lstsq(design, y)[0]),
            }
            figures = {
                "standard errors, **gradfit**": (model.stderr[first:], certified["stderr"]),
                "standard errors, statsmodels' QR": (by_qr.bse, certified["stderr"]),
                "R², **gradfit**": (model.r_squared, certified["r_squared"]),
                "R², statsmodels' QR": (by_qr.rsquared, certified["r_squared"]),
            }
        coefficients.setdefault("ceiling", {})[name] = f"{certified['float64_ceiling_digits']:.1f}"
        for tool, theta in answers.items():
            coefficients.setdefault(tool, {})[name] = _digits(theta, certified["coef"])
        for label, pair in figures.items():
            statistics.setdefault(label, {})[name] = _digits(*pair)
    tables = {"nist": coefficients, "nist statistics": statistics}
    return {name: [{"": label} | row for label, row in table.items()] for name, table in tables.items()}


def _digits(values, certified):
    certified = np.array(certified, float)
    error = (abs(values - certified) / np.where(certified == 0, 1, abs(certified))).max()
    return f"{max(-np.log10(max(error, 1e-15)), 0):.1f}"
