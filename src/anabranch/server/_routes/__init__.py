"""The endpoints of each wire format, in a list `ROUTES`."""
