"""Private Redis and PostgreSQL servers on loopback, from the programs that Debian installs.

require(RedisServer.available(), "redis-server is not installed")
with RedisServer(tmp_path) as server:
    connect(server.url)
"""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_PATIENCE = 60


class _Server:
    """Keeps its port, password and data from one start to the next."""

    stop_signal = signal.SIGTERM

    def __init__(self, directory):
        self.password = "pw" + secrets.token_hex(8)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.directory = Path(directory) / f"{type(self).__name__}-{self.port}"
        self.directory.mkdir(parents=True)
        self.log = self.directory / "log"
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        """Returns once the server answers. Does nothing if it is running."""
        if self.process is not None:
            return
        with self.log.open("ab") as log:
            self.process = self._spawn(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        deadline = time.monotonic() + _PATIENCE
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"The server did not start:\n{self.log.read_text()}")
            time.sleep(0.02)

    def stop(self):
        """An orderly shutdown, which drops the clients."""
        self._end(self.stop_signal)

    def kill(self):
        """A crash."""
        self._end(self.kill_signal)

    def restart(self):
        self.stop()
        self.start()

    def _end(self, how):
        process, self.process = self.process, None
        if process is not None:
            process.send_signal(how)
            process.send_signal(signal.SIGCONT)  # a test may have paused it
            try:
                process.wait(_PATIENCE)
            finally:
                process.kill()


class RedisServer(_Server):
    """Forgets everything when it ends, unless `appendonly`."""

    kill_signal = signal.SIGKILL

    def __init__(self, directory, *, appendonly=False):
        super().__init__(directory)
        self.appendonly = appendonly
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    @classmethod
    def available(cls):
        return shutil.which("redis-server") is not None

    def _spawn(self, **streams):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command += ["--requirepass", self.password, "--dir", self.directory]
        command += ["--appendonly", "yes" if self.appendonly else "no"]
        return subprocess.Popen(command, **streams)

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5) as client:
            client.sendall(f"AUTH {self.password}\r\nPING\r\n".encode())
            with client.makefile("rb") as replies:
                return [replies.readline(), replies.readline()] == [b"+OK\r\n", b"+PONG\r\n"]
        return False


class PostgresServer(_Server):
    """Its data is in a temporary folder: the user `postgres` cannot enter root's `directory`."""

    stop_signal = signal.SIGINT
    kill_signal = signal.SIGQUIT  # as SIGKILL, recovery included, but it leaves no child behind

    def __init__(self, directory):
        super().__init__(directory)
        self.url = f"postgresql://postgres:{self.password}@127.0.0.1:{self.port}/postgres"
        self._home = None
        as_postgres = {"user": "postgres", "group": "postgres", "extra_groups": []}
        self._user = as_postgres if os.geteuid() == 0 else {}

    @classmethod
    def available(cls):
        return cls._programs() is not None

    @staticmethod
    def _programs():
        found = Path("/usr/lib/postgresql").glob("*/bin/initdb")
        return max((initdb.parent for initdb in found), default=None)

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._home)

    def _create(self):
        self._home = Path(tempfile.mkdtemp(prefix="anabranch-postgres-"))
        (self._home / "password").write_text(self.password)
        if self._user:
            for path in (self._home, self._home / "password"):
                shutil.chown(path, "postgres", "postgres")
        command = [self._programs() / "initdb", "-D", "data", "-U", "postgres", "--no-sync"]
        command += ["--auth=scram-sha-256", "--pwfile=password", "--encoding=UTF8", "--locale=C"]
        subprocess.run(command, cwd=self._home, check=True, stdout=subprocess.PIPE, **self._user)

    def _spawn(self, **streams):
        if self._home is None:
            self._create()
        command = [self._programs() / "postgres", "-D", "data", "-p", str(self.port)]
        command += ["-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories="]
        return subprocess.Popen(command, cwd=self._home, **self._user, **streams)

    def _answers(self):
        command = [self._programs() / "pg_isready", "-q", "-d", self.url]
        return subprocess.run(command, check=False).returncode == 0
