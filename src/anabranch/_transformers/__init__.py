"""The built-in projections, written on the public transformer API alone."""
