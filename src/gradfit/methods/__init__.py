"""Methods beyond the plain ones of core/methods.py: for mini-batches, for kinks and for quantiles."""
