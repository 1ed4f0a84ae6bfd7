"""What node code calls to stream something out."""
