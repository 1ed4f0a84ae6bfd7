"""What the server and its own client both read and write. It does no I/O.

entries      a run's events, as the event log keeps them and as the client gets them
states       each state as what it adds to those before it, or to what the client holds
shown        the parts of configs and metadata that leave the server

"""
