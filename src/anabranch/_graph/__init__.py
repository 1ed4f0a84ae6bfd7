"""The face that users hold: joins a source to a mux, for async and sync callers."""
