"""What every layer needs: checks of arguments, JAX's settings, compiled programs, and output."""
