"""What the server and its own client both read and write. It does no I/O.

    entries      a run's events, as the event log keeps them and as the client gets them
    states       each state as what it adds to those before it, or to what the client holds
    snapshots    stored states and outlines
    shown        the parts of configs and metadata that leave the server
    naming       where the routes are, and how a run's id is made

A change that an older client or server would misread needs a new `naming.PREFIX`.
"""
