"""Private Redis and PostgreSQL servers, and what goes around them, from Debian's programs.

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
from queue import SimpleQueue
from threading import Thread

_PATIENCE = 60
_AS_POSTGRES = {"user": "postgres", "group": "postgres", "extra_groups": []}
_NOT_ROOT = _AS_POSTGRES if os.geteuid() == 0 else {}


class _Server:
    """Keeps its port, password and data from one start to the next."""

    stop_signal = signal.SIGTERM

    def __init__(self, directory, password=None):
        self.password = password or "pw" + secrets.token_hex(8)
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

    def __init__(self, directory, *, appendonly=False, primary=None):
        super().__init__(directory, primary and primary.password)
        self.primary = primary
        self.appendonly = appendonly
        self.url = f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    @classmethod
    def available(cls):
        return shutil.which("redis-server") is not None

    def _spawn(self, **streams):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command += ["--requirepass", self.password, "--dir", self.directory]
        command += ["--appendonly", "yes" if self.appendonly else "no"]
        command += ["--masterauth", self.password, "--repl-diskless-sync", "no"]
        if self.primary:
            command += ["--replicaof", "127.0.0.1", str(self.primary.port)]
        return subprocess.Popen(command, **streams)

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5) as client:
            client.sendall(f"AUTH {self.password}\r\nPING\r\n".encode())
            with client.makefile("rb") as replies:
                return [replies.readline(), replies.readline()] == [b"+OK\r\n", b"+PONG\r\n"]
        return False


class RedisSentinel(RedisServer):
    """Watches `watched` as "agents", and fails it over by itself."""

    def __init__(self, directory, watched):
        super().__init__(directory)
        self.settings = self.directory / "sentinel.conf"
        self.settings.write_text(
            f"bind 127.0.0.1\nport {self.port}\ndir {self.directory}\nrequirepass {self.password}\n"
            f"sentinel monitor agents 127.0.0.1 {watched.port} 1\n"
            f"sentinel auth-pass agents {watched.password}\n"
            "sentinel down-after-milliseconds agents 500\n"
        )

    def _spawn(self, **streams):
        return subprocess.Popen(["redis-server", self.settings, "--sentinel"], **streams)


class PostgresServer(_Server):
    """Its data is in a temporary folder: the user `postgres` cannot enter root's `directory`."""

    stop_signal = signal.SIGINT
    kill_signal = signal.SIGQUIT  # as SIGKILL, recovery included, but it leaves no child behind

    def __init__(self, directory, password=None):
        super().__init__(directory, password)
        self.url = f"postgresql://postgres:{self.password}@127.0.0.1:{self.port}/postgres"
        self._home = None
        self._user = _NOT_ROOT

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

    def _make_home(self, **files):
        self._home = Path(tempfile.mkdtemp(prefix="anabranch-postgres-"))
        for name, text in files.items():
            (self._home / name).write_text(text)
        if self._user:
            for path in (self._home, *self._home.iterdir()):
                shutil.chown(path, "postgres", "postgres")

    def _create(self):
        self._make_home(password=self.password)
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


class PostgresStandby(PostgresServer):
    """A copy of `primary` that follows it, until `SELECT pg_promote()`."""

    stop_signal = PostgresServer.kill_signal  # nothing of it is kept, so spare it the checkpoint

    def __init__(self, directory, primary):
        super().__init__(directory, primary.password)
        self._primary = primary

    def _create(self):
        self._make_home()
        command = [self._programs() / "pg_basebackup", "-d", self._primary.url, "-D", "data"]
        command += ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        subprocess.run(command, cwd=self._home, check=True, **self._user)
        with (self._home / "data" / "postgresql.auto.conf").open("a") as settings:
            settings.write("fsync = off\n")  # or it syncs every file as it starts


class PgBouncer(PostgresServer):
    """In transaction mode. It has two connections to `server`, and uses them in turn."""

    stop_signal = kill_signal = signal.SIGTERM

    def __init__(self, directory, server):
        super().__init__(directory, server.password)
        self._server = server

    @classmethod
    def available(cls):
        return super().available() and cls._program() is not None

    @staticmethod
    def _program():
        return shutil.which("pgbouncer") or shutil.which("/usr/sbin/pgbouncer")

    def _spawn(self, **streams):
        settings = (
            f"[databases]\n* = host=127.0.0.1 port={self._server.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = scram-sha-256\nauth_file = users\nadmin_users = postgres\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        if self._home is None:
            self._make_home(settings=settings, users=f'"postgres" "{self.password}"\n')
        command = [self._program(), "settings"]
        return subprocess.Popen(command, cwd=self._home, **self._user, **streams)


class Proxy:
    """Leads to the loopback port `target`, whose answers it holds back for `delay` seconds.

    Changing `target` affects new connections only, as when a host name moves.
    """

    def __init__(self, target, delay=0):
        self.target = target
        self.delay = delay
        self.round_trips = 0
        self.cut_after = None
        """Once: a request that holds these bytes arrives, but its answer is lost."""
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self.target)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            asked = SimpleQueue()
            Thread(target=self._carry_requests, args=(client, server, asked), daemon=True).start()
            try:
                while answer := server.recv(2**20):
                    if requests := [asked.get() for _ in range(asked.qsize())]:
                        if "cut" in requests:
                            break
                        self.round_trips += 1
                        time.sleep(self.delay)
                    client.sendall(answer)
            finally:
                client.shutdown(socket.SHUT_RDWR)

    def _carry_requests(self, client, server, asked):
        with suppress(OSError):
            while request := client.recv(2**20):
                if cut := self.cut_after is not None and self.cut_after in request:
                    self.cut_after = None
                asked.put("cut" if cut else "answer")
                server.sendall(request)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
