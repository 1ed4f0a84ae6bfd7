"""What the child processes of the PostgreSQL tests run."""

import signal

import psycopg
from checkpoint.saver_support import on, three_steps

from anabranch import CheckpointError
from anabranch.checkpoint import PostgresSaver


def freeze_in_step_b(pipe, url, moment, lease):
    """Stops itself in the transaction that stores "b", and reports how the run ended."""
    real, armed = getattr(psycopg.Connection, moment), []

    def freeze(connection, *args, **options):
        if armed and (moment == "commit" or args[0].startswith("INSERT")):
            armed.clear()
            pipe.send("freezing")
            signal.raise_signal(signal.SIGSTOP)
        return real(connection, *args, **options)

    async def arm():
        armed.append(True)

    setattr(psycopg.Connection, moment, freeze)
    with PostgresSaver(url, lease=lease, timeout=60) as saver:
        try:
            pipe.send(three_steps(saver, arm).invoke({}, on("t")))
        except CheckpointError as error:
            pipe.send(error)
