"""A loopback proxy between a client and a server of ours, which can break as a network does."""

import contextlib
import socket
import threading
import urllib.parse


class Proxy:
    def __init__(self, url):
        self.target = url
        self.bytes_left = float("inf")  # towards the server, after which every connection is cut
        self.cut_after = None  # or in place of the answer to a request with this text
        self.flowing = threading.Event()
        self.flowing.set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.bytes_left, self.cut_after = float("inf"), None
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._sockets.append(self._listener)
        self.flowing.set()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", urllib.parse.urlsplit(self.target).port))
                self._sockets += [client, server]
                for way in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pump, args=way, daemon=True).start()

    def _pump(self, source, sink, is_upward):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.flowing.wait()
                if is_upward and len(data) >= self.bytes_left:
                    sink.sendall(data[: self.bytes_left])
                    return self.cut()
                if not is_upward and self.cut_after is source:
                    return self.cut()
                if is_upward and isinstance(self.cut_after, bytes) and self.cut_after in data:
                    self.cut_after = sink
                self.bytes_left -= len(data) * is_upward
                sink.sendall(data)
            self.flowing.wait()
            sink.shutdown(socket.SHUT_WR)
        return None
