"""Pure JAX: no I/O, no warnings, the dtype of the inputs, and a status instead of an error."""
