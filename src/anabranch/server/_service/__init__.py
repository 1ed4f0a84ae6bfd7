"""Graphs, threads and runs, as every wire format needs them."""
