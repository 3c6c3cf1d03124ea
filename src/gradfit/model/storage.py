"""The model file: JSON with a format version and a checksum. docs/reference.md describes it.

Other results become JSON by way of `for_json` too.
"""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from gradfit.core.history import History
from gradfit.data.schema import Omissions, Schema
from gradfit.errors import MAX_SAVED_COLUMNS
from gradfit.model.evidence import Quality, Saved, Uncertainty
from gradfit.support.output import replacing

_FORMAT, _VERSION = "gradfit-model", 3
_OPTIONAL = ("precondition", "learning_rate", "momentum", "is_compressed", "batch_size", "best_step", "scale")


def write(path: str | os.PathLike[str], state: dict[str, Any]) -> None:
    quality, uncertainty, condition, curvature = state["evidence"]
    if len(state["theta"]) - 1 > MAX_SAVED_COLUMNS:
        uncertainty = uncertainty._replace(root=None)
    fields = {name: value for name, value in state.items() if name not in ("evidence", "checkpoint")}
    fields.update(
        schema=state["schema"] and asdict(state["schema"]),
        omissions=asdict(state["omissions"]),
        history=state["history"] and state["history"]._asdict(),
        dtype=state["theta"].dtype.name,
        quality=quality._asdict(),
        uncertainty=uncertainty._asdict(),
        condition=condition,
        curvature=curvature,
    )
    model = for_json(fields, spell=str)  # which `float` reads back
    with replacing(path) as file:
        document = {"format": _FORMAT, "version": _VERSION, "model": model, "sha256": _checksum(model)}
        file.write(json.dumps(document, allow_nan=False) + "\n")


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields of a `Model`."""
    try:
        with open(path, "rb") as file:
            document = json.load(file)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a gradfit model: {error}") from None
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a gradfit model")
    version = document.get("version")
    if isinstance(version, int) and version > _VERSION:
        raise ValueError(f"{path} has format version {version}, newer than this gradfit's {_VERSION}; upgrade gradfit")
    if version not in range(1, _VERSION + 1) or document.get("sha256") != _checksum(document.get("model")):
        raise ValueError(f"{path} is damaged: its contents don't match its checksum or its format version")
    return _fields(document["model"])


def _fields(model: dict[str, Any]) -> dict[str, Any]:
    def array(values: Any, dtype: Any = np.float64) -> Any:
        return None if values is None else np.array(values, dtype)

    history, spread, condition = model["history"], model["uncertainty"], model["condition"]
    quality = Quality(*(array(model["quality"][name]) for name in Quality._fields))
    uncertainty = Uncertainty(
        caveat=spread["caveat"],
        rank=spread["rank"],
        weight=float(spread["weight"]),
        scales=array(spread["scales"]),
        root=array(spread["root"]),
    )
    curvature = model.get("curvature") and tuple(map(float, model["curvature"]))
    if history is not None:
        history = History(
            **{name: array(values, np.int32 if name == "step" else np.float64) for name, values in history.items()}
        )
    return {
        **{name: model[name] for name in ("steps", "status", "method", "rows", "has_intercept")},
        **{name: model.get(name) for name in _OPTIONAL},
        "theta": array(model["theta"], model["dtype"]),
        "cost": float(model["cost"]),
        "error": float(model["error"]),
        "history": history,
        "omissions": Omissions(**model["omissions"]),
        "schema": Schema.from_dict(model["schema"]),
        "evidence": Saved(quality, uncertainty, condition and float(condition), curvature),
    }


def for_json(value: Any, spell: Callable[[float], str | None] = lambda _: None) -> Any:
    """As plain values. JSON has no NaN or infinity, so `spell` gives what stands for them."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return value.tolist() if np.isfinite(value).all() else for_json(value.tolist(), spell)
    if isinstance(value, float):
        return value if math.isfinite(value) else spell(value)
    if isinstance(value, Mapping):
        return {name: for_json(item, spell) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [for_json(item, spell) for item in value]
    return value


def _checksum(model: Any) -> str:
    return hashlib.sha256(json.dumps(model, sort_keys=True).encode()).hexdigest()
