"""One module per outside system. Each needs the extra of the same name."""
