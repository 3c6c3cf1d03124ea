"""The ten-point example, and the textbook's recipe for it."""

from typing import Any

X = (1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, 5.0)
Y = (1.0, 2.0, 4.0, 3.0, 5.5, 8.0, 6.0, 8.4, 10.0, 4.0)
RECIPE: dict[str, Any] = {"method": "gd", "learning_rate": 0.01, "stop": "cost_change", "tol": 1e-5}
