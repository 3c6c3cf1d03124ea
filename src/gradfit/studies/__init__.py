"""Experiments on top of `fit`: verify, sweep and compare."""
