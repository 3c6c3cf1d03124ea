"""The fitted model, its statistics and its file."""

from gradfit.model.model import Model, Prediction, load

__all__ = ["Model", "Prediction", "load"]
