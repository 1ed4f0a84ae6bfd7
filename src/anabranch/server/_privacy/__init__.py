"""What a client may see of events and states."""
