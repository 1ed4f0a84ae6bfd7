"""One encoder per wire format."""
