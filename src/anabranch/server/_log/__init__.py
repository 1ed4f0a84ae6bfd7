"""Which runs there are, and the frames of those that can be joined."""
