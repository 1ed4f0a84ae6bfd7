"""Builds graphs and runs them in supersteps. Emits to a sink; knows no projection."""
