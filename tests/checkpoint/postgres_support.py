"""What the child processes of the PostgreSQL tests run."""

import signal

import anyio
from checkpoint.saver_support import on, three_steps

from anabranch import CheckpointError
from anabranch.checkpoint import PostgresSaver, _postgres


def freeze_in_step_b(pipe, url, moment, lease):
    """Stops itself before the trip that has `moment` and stores "b". Reports how the run ended."""
    real, armed = _postgres.exchange, []

    def freeze(connection, queries, patience):
        if armed and any(sql.startswith(moment) for sql, _ in queries):
            armed.clear()
            pipe.send("freezing")
            signal.raise_signal(signal.SIGSTOP)
        return real(connection, queries, patience)

    async def arm():
        armed.append(True)

    _postgres.exchange = freeze
    with PostgresSaver(url, lease=lease, timeout=60) as saver:
        try:
            pipe.send(three_steps(saver, arm).invoke({}, on("t")))
        except CheckpointError as error:
            pipe.send(error)


def die_at_statement(pipe, url, number):
    """Opens a database, and is killed once the server has run this many of its statements."""
    real, left = _postgres.exchange, number

    def exchange(connection, queries, patience):
        nonlocal left
        answers = real(connection, queries[:left], patience) if left else []
        if (left := left - len(queries)) <= 0:
            signal.raise_signal(signal.SIGKILL)
        return answers

    _postgres.exchange = exchange
    with PostgresSaver(url) as saver:
        anyio.run(saver.alist_threads)
