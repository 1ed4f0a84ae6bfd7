"""The endpoints of each wire format. Each module has a list `ROUTES`."""
