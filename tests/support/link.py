"""A network link that a test can cut, in front of a server of the test's own."""

import contextlib
import socket
import threading

from tests.support.nats_cluster import free_ports


class Link:
    """A context manager. `url` is the given one, by way of this link. It starts cut."""

    def __init__(self, url):
        host = url.removeprefix("nats://").partition("?")[0]
        self._server = "127.0.0.1", int(host.partition(",")[0].rpartition(":")[2])
        [self._port] = free_ports(1)
        self.url = url.replace(host, f"127.0.0.1:{self._port}")
        self.connections = 0
        self._sockets, self._threads, self._lock = [], [], threading.Lock()
        self._is_silent = False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.cut()

    def mend(self):
        self.cut()
        listener = socket.create_server(("127.0.0.1", self._port))
        self._sockets, self._is_silent = [listener], False
        self._start(self._accept, listener)

    def silence(self):
        """Connections stay, and nothing gets through."""
        self._is_silent = True

    def cut(self):
        with self._lock:
            sockets, self._sockets = self._sockets, []
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        while self._threads:
            self._threads.pop().join()
        for each in sockets:
            each.close()

    def _start(self, work, *arguments):
        thread = threading.Thread(target=work, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(self._server)
                with self._lock:
                    if not self._sockets:
                        return [each.close() for each in ends]
                    self._sockets += ends
                    self.connections += 1
                    for each in ends:
                        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._start(self._pass_on, *ends)
                    self._start(self._pass_on, *reversed(ends))

    def _pass_on(self, source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not self._is_silent:
                    target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
