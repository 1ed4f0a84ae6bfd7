"""Owns runs, and knows no HTTP. It takes a `RunSpec`, and refuses with the errors in `_errors`.

    spec         a run, as plain data
    runner       admits runs, hosts them, drains them, and takes over those of other workers
    admission    limits, and each thread's turn
    inputs       checks a run's input against what its thread has stored
    context      a run's context, from its client's part and the app's
    job          one run on this worker, from its acceptance to its end or its hand-over
    pump         reads a run's events into an encoder
    attempts     makes one stream of events out of a run's attempts on several workers
    recovery     decides what becomes of a run that another worker has left
    threads, run_records, tickets, leases    what is stored in the saver

A run is one of three kinds:

    direct    Its events go straight to its one client, which can hold it back.
    logged    Its events go to the log, and every client reads them there, in any format.
    durable   It is logged, outlives its client, and has a thread in a lasting saver. It has a
              ticket until it ends, so that another worker, or this one restarted, can go on.
"""
