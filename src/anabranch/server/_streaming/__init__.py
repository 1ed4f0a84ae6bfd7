"""Carries a run's events to its clients, directly or through the log."""
