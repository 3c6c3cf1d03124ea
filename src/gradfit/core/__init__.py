"""The descent itself. Read this folder first: cost.py, objective.py, methods.py, loop.py, then stopping.py."""
