"""Real redis-servers on free loopback ports: alone, replicated, under Sentinel or as a cluster."""

import contextlib
import itertools
import random
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

_ports = itertools.count(random.SystemRandom().randrange(20_000))


def program():
    return shutil.which("redis-server") or shutil.which("valkey-server")


def free_port():
    """Below the system's own range, from which any new connection could take it meanwhile."""
    while True:
        port = 12_000 + next(_ports) % 20_000
        with contextlib.suppress(OSError), socket.socket() as probe:
            # A child that another thread forks now keeps the probe, which must not block the port.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("127.0.0.1", port))
            return port


class RedisServer:
    """Keeps nothing over a restart, except what a client saved with SAVE."""

    def __init__(self, folder, password=None, *, options=()):
        self.folder, self.password, self.options = Path(folder), password, options
        self.folder.mkdir(exist_ok=True)
        self.port = free_port()
        self.process = None

    @property
    def url(self):
        login = f":{self.password}@" if self.password else ""
        return f"redis://{login}127.0.0.1:{self.port}/0"

    def start(self):
        command = [program(), *map(str, self.options), "--bind", "127.0.0.1", "--save", ""]
        command += ["--port", str(self.port), "--dir", str(self.folder)]
        command += ["--repl-diskless-sync-delay", "0"]
        if self.password:
            command += ["--requirepass", self.password, "--masterauth", self.password]
        with (log := self.folder / "redis.log").open("wb") as output:
            self.process = subprocess.Popen(command, stdout=output)
        deadline = time.monotonic() + 30
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"redis-server did not start:\n{log.read_text()}")
            time.sleep(0.01)
        return self

    def _answers(self):
        try:
            return self.send("PING").startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False

    def send(self, command):
        with socket.create_connection(("127.0.0.1", self.port), timeout=10) as connection:
            connection.sendall(command.encode() + b"\r\n")
            return connection.recv(4096)

    def ask(self, command):
        """The first part of the reply, as text."""
        with socket.create_connection(("127.0.0.1", self.port), timeout=10) as connection:
            for line in [f"AUTH {self.password}"] * bool(self.password) + [command]:
                connection.sendall(line.encode() + b"\r\n")
                reply = connection.recv(65536)
        return reply.decode()

    def follow(self, primary):
        self.ask(f"REPLICAOF 127.0.0.1 {primary.port}")
        self.wait_for_sync()

    def wait_for_sync(self):
        until(lambda: "master_link_status:up" in self.ask("INFO replication"))

    def give_address_to(self, other):
        """As a DNS name moves: new connections go to ``other``, and old ones stay where they are.

        The two objects swap their processes, so this one still stands for what is at its address.
        """
        port = free_port()
        assert self.ask(f"CONFIG SET port {port}").startswith("+OK")
        assert other.ask(f"CONFIG SET port {self.port}").startswith("+OK")
        self.process, other.process, other.port = other.process, self.process, port

    def freeze(self):
        """Accept connections, and answer none."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.kill()


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


class ManagedRedis(contextlib.ExitStack):
    """A primary and a replica behind one address, as a cloud's service has them."""

    def __init__(self, folder, password=None):
        super().__init__()
        self.folder, self.password = Path(folder), password

    def __enter__(self):
        try:
            self.url = self._start()
        except BaseException:
            self.close()
            raise
        return self

    def _server(self, name, *options):
        return self.enter_context(RedisServer(self.folder / name, self.password, options=options))

    def _start_pair(self):
        self.primary, self.replica = self._server("first"), self._server("second")
        self.replica.follow(self.primary)

    def _start(self):
        self._start_pair()
        return self.primary.url

    def fail_over(self, *, demote=True):
        """Promote the replica. The old primary stays up, and keeps its connections."""
        self.replica.ask("REPLICAOF NO ONE")
        self.primary.give_address_to(self.replica)
        if demote:
            self.replica.follow(self.primary)


class SentinelRedis(ManagedRedis):
    """The URL also names a sentinel that is down."""

    def _start(self):
        self._start_pair()
        (settings := self.folder / "sentinel.conf").write_text(
            f"sentinel monitor main 127.0.0.1 {self.primary.port} 1\n"
            "sentinel down-after-milliseconds main 1500\n"
            "sentinel failover-timeout main 3000\n"
            + f"sentinel auth-pass main {self.password}\n"
            * bool(self.password)
        )
        self.sentinel = self._server("sentinel", settings, "--sentinel")
        until(
            lambda: "master-link-status\r\n$2\r\nok" in self.sentinel.ask("SENTINEL REPLICAS main")
        )
        (down := self._server("down")).kill()
        hosts = f"127.0.0.1:{down.port},127.0.0.1:{self.sentinel.port}"
        if self.password:
            return f"redis+sentinel://:{self.password}@{hosts}/main/0?sentinel_password={self.password}"
        return f"redis+sentinel://{hosts}/main"

    def fail_over(self, *, kill=False):
        """If the old primary lives, it takes writes for several seconds more."""
        if kill:
            self.primary.kill()
        else:
            until(lambda: self.sentinel.ask("SENTINEL FAILOVER main").startswith("+OK"))
        self.primary, self.replica = self.replica, self.primary
        named = "SENTINEL GET-MASTER-ADDR-BY-NAME main"
        until(lambda: f"\n{self.primary.port}\r" in self.sentinel.ask(named))


class ClusterRedis(ManagedRedis):
    """Three primaries. The first, which the URL names, has a replica and nearly all the slots."""

    def _start(self):
        buses = [free_port() for _ in range(4)]
        options = "--cluster-enabled", "yes", "--cluster-announce-ip", "127.0.0.1"
        options += "--cluster-node-timeout", 1500, "--cluster-replica-validity-factor", 0
        nodes = [self._server(f"node{bus}", *options, "--cluster-port", bus) for bus in buses]
        self.primary, *self.others, self.replica = nodes
        for epoch, (node, slots) in enumerate(zip(nodes, ("2 16383", "0 0", "1 1"), strict=False)):
            node.ask(f"CLUSTER SET-CONFIG-EPOCH {epoch + 1}")
            node.ask(f"CLUSTER ADDSLOTSRANGE {slots}")
        for place, node in enumerate(nodes):
            for other, bus in list(zip(nodes, buses, strict=True))[:place]:
                node.ask(f"CLUSTER MEET 127.0.0.1 {other.port} {bus}")
        name = self.primary.ask("CLUSTER MYID").split()[1]
        until(lambda: self.replica.ask(f"CLUSTER REPLICATE {name}").startswith("+OK"))
        self.replica.wait_for_sync()
        until(lambda: all("cluster_state:ok" in node.ask("CLUSTER INFO") for node in nodes))
        until(lambda: all("slave" in node.ask("CLUSTER NODES") for node in nodes))
        return self.primary.url.replace("redis:", "redis+cluster:")

    def fail_over(self, *, kill=False):
        self.primary.kill() if kill else self.replica.ask("CLUSTER FAILOVER")
        self.primary, self.replica = self.replica, self.primary
        until(lambda: "role:master" in self.primary.ask("INFO replication"))
        # Running workers know the other nodes, but a new one needs a node that is up.
        self.url = self.url.removesuffix("/0") + f",127.0.0.1:{self.others[0].port}"


def need_redis():
    """Skips the test if there is no program or no client."""
    import pytest

    pytest.importorskip("redis")
    if program() is None:
        pytest.skip("redis-server is not on PATH")


def redis_server(folder, password=None):
    """A server to enter with ``with``."""
    need_redis()
    return RedisServer(folder, password)
