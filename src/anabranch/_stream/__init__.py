"""Channels, flow control, the mux and the run. Knows no graph."""
