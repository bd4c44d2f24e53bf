"""Real NATS servers on free loopback ports, for tests, benchmarks and the demo."""

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from pathlib import Path

from kvlog_store.clock import Deadline

NO_SERVER = (
    "no nats-server: run scripts/get-nats-server.sh, put one on the PATH, or set NATS_SERVER"
)
# A pool of three, and one for the system account, which carries the elections.
_ROUTES_TO_A_PEER = 4


def find_server():
    """The program's path, or None."""
    unpacked = Path(__file__).parents[2] / ".tools" / "nats-server"
    return os.environ.get("NATS_SERVER") or shutil.which(unpacked) or shutil.which("nats-server")


def free_ports(count):
    """From below the range of outgoing connections, which could take a stopped node's port."""
    ports = []
    while len(ports) < count:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in ports:
                ports.append(port)
    return ports


class NatsCluster:
    """A context manager. One node is a plain server; more are a cluster.

    It runs the configuration that docs/cluster.md gives, and `url` says so. With `sync=False` the
    servers have their default `sync_interval`. `config` is added to each node's file, and
    `jetstream` to its section of that name; None turns JetStream off.
    """

    def __init__(self, folder, nodes=3, *, sync=True, config="", jetstream=""):
        self.program = find_server()
        if self.program is None:
            raise RuntimeError(NO_SERVER)
        self.folder = Path(folder)
        self.nodes = range(nodes)
        ports = free_ports(3 * nodes)
        self.ports, self._route_ports, self._monitor_ports = ports[::3], ports[1::3], ports[2::3]
        self._processes = {}
        self.folder.mkdir(parents=True, exist_ok=True)
        self._statement = {"sync": "always"} if sync else {}
        if sync and jetstream is not None:
            jetstream += "\nsync_interval: always"
        for node in self.nodes:
            (self.folder / f"n{node}.conf").write_text(self._config(node, config, jetstream))

    @property
    def url(self):
        return self.url_with()

    @property
    def plain_url(self):
        return "nats://" + ",".join(f"127.0.0.1:{port}" for port in self.ports)

    def url_with(self, **options):
        query = urllib.parse.urlencode(self._statement | options)
        return f"{self.plain_url}?{query}".removesuffix("?")

    def __enter__(self):
        new = [path for node in self.nodes if not (path := self.folder / f"n{node}").exists()]
        try:
            self.start()
            retries = 3
            while not self._has_all_peers():
                if (retries := retries - 1) < 0:
                    raise RuntimeError(f"the servers count {self.cluster_sizes()} peers")
                self.kill()
                for path in new:  # or the servers would read the wrong count back
                    shutil.rmtree(path)
                self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()

    def start(self, *nodes):
        """Start these nodes, or all that are down, and wait until they have caught up."""
        down = [node for node in nodes or self.nodes if node not in self._processes]
        for node in down:
            self._launch(node)
        for node in down if len(self.nodes) > 1 else ():
            # After a crash, 2.10.27 sometimes stays "not current with the meta leader".
            if not self._comes_true(self._is_healthy, node, 30):
                self.kill(node)
                self._launch(node)
        for node in self._processes:
            self._wait_until(self._is_healthy, node)

    def _launch(self, node):
        command = [self.program, "-c", str(self.folder / f"n{node}.conf")]
        # Where it can be had, the server dies with this thread, however that ends.
        if sys.platform == "linux" and shutil.which("setpriv"):
            command = ["setpriv", "--pdeathsig", "KILL", *command]
        with open(self.folder / f"n{node}.log", "ab") as log:
            self._processes[node] = subprocess.Popen(
                command, stdout=log, stderr=log, start_new_session=True
            )
        # Nodes that dial each other at once can each drop the other's route as a duplicate.
        self._wait_until(self._is_connected, node)

    def kill(self, *nodes):
        """Kill these nodes, or all, as a crash would."""
        processes = [self._processes.pop(node) for node in nodes or list(self._processes)]
        for process in processes:
            process.kill()
        for process in processes:
            process.wait()

    def stop(self):
        """End all nodes in good order."""
        for process in self._processes.values():
            process.terminate()
            process.wait()
        self._processes.clear()

    def pause(self, node):
        self._processes[node].send_signal(signal.SIGSTOP)
        os.waitpid(self._processes[node].pid, os.WUNTRACED)

    def resume(self, node):
        self._processes[node].send_signal(signal.SIGCONT)

    def reconfigure(self, old, new):
        """Replace text in the nodes' files, and wait until the running ones have reloaded them."""
        for node in self.nodes:
            path = self.folder / f"n{node}.conf"
            path.write_text(path.read_text().replace(old, new))
        for node, process in self._processes.items():
            before = self._loaded_at(node)
            process.send_signal(signal.SIGHUP)
            self._wait_until(lambda node, before=before: self._loaded_at(node) != before, node)

    @contextlib.contextmanager
    def out_of_descriptors(self):
        """Meanwhile the running nodes can open no file, and take no connection. Linux only."""
        with contextlib.ExitStack() as restoring:
            for process in self._processes.values():
                limits = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
                resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
                restoring.callback(resource.prlimit, process.pid, resource.RLIMIT_NOFILE, limits)
            yield

    def streams(self, node=None):
        """The details of each stream on a running node, by name."""
        node = next(iter(self._processes)) if node is None else node
        accounts = self._monitor(node, "jsz?streams=true&config=true").get("account_details", [])
        return {s["name"]: s for account in accounts for s in account.get("stream_detail", [])}

    def has_leader(self):
        """Whether every running node knows a running leader of the cluster."""
        running = [f"n{node}" for node in self._processes]
        views = [self._monitor(node, "jsz").get("meta_cluster", {}) for node in self._processes]
        return all(view.get("leader") in running for view in views)

    def cluster_sizes(self):
        """How many servers each running node takes the cluster to have."""
        views = [self._monitor(node, "jsz").get("meta_cluster", {}) for node in self._processes]
        return [view.get("cluster_size") for view in views]

    def requests(self):
        """How many messages the running nodes' clients have sent."""
        pages = [self._monitor(node, "connz") for node in self._processes]
        return sum(client["in_msgs"] for page in pages for client in page["connections"])

    def connections(self):
        return sum(self._monitor(node, "connz")["total"] for node in self._processes)

    def _has_all_peers(self):
        """A new cluster of 2.10.27 sometimes records two peers only, and then cannot fail over."""
        deadline = Deadline(5)
        while len(self.nodes) > 1 and set(self.cluster_sizes()) != {len(self.nodes)}:
            if deadline.passed():
                return False
            time.sleep(0.05)
        return True

    def _comes_true(self, test, node, seconds):
        deadline = Deadline(seconds)
        while self._processes[node].poll() is None and not deadline.passed():
            with contextlib.suppress(OSError):
                if test(node):
                    return True
            time.sleep(0.02)
        return False

    def _wait_until(self, test, node):
        if not self._comes_true(test, node, 90):
            log = (self.folder / f"n{node}.log").read_text()
            raise RuntimeError(f"nats-server n{node} did not come up:\n{log[-3000:]}")

    def _is_connected(self, node):
        socket.create_connection(("127.0.0.1", self.ports[node]), timeout=2).close()
        routes = self._monitor(node, "routez")["num_routes"]
        return routes >= _ROUTES_TO_A_PEER * (len(self._processes) - 1)

    def _loaded_at(self, node):
        return self._monitor(node, "varz")["config_load_time"]

    def _is_healthy(self, node):
        return self._monitor(node, "healthz")["status"] == "ok"

    def _monitor(self, node, page):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(
            f"http://127.0.0.1:{self._monitor_ports[node]}/{page}", timeout=5
        ) as reply:
            return json.load(reply)

    def _config(self, node, config, jetstream):
        lines = [
            f"server_name: n{node}",
            f"listen: 127.0.0.1:{self.ports[node]}",
            f"http: 127.0.0.1:{self._monitor_ports[node]}",
            config,
        ]
        if jetstream is not None:
            store = json.dumps(str(self.folder / f"n{node}"), ensure_ascii=False)
            lines.append(f"jetstream {{\nstore_dir: {store}\n{jetstream}\n}}")
        if len(self.nodes) > 1:
            routes = ", ".join(f"nats://127.0.0.1:{port}" for port in self._route_ports)
            listen = f"127.0.0.1:{self._route_ports[node]}"
            lines.append(f"cluster {{\nname: kvlog\nlisten: {listen}\nroutes: [{routes}]\n}}")
        return "\n".join(lines) + "\n"
