"""Thin blocking wrappers over the async implementation, on `anyio.from_thread`."""
