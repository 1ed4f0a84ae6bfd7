"""HTTP with no graph in it: who gets in, what a body may be, and how a stream is sent."""
