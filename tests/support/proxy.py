"""A loopback TCP proxy that misbehaves on request."""

import contextlib
import socket
import threading
import time

from tests.support.servers import free_port, release_port


class Proxy:
    """`with Proxy(server.port) as proxy:`, then connect to `proxy.url`.

    Set `delay` to add that many seconds in each direction. `connections` counts those accepted, and
    `dropped` the replies that were lost.
    """

    def __init__(self, target_port):
        self.target_port = target_port
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.delay = 0.0
        self.connections = 0
        self.dropped = 0
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._lock = threading.Lock()
        self._pairs = set()
        self._drops = []
        self._flowing = threading.Event()
        self._flowing.set()
        self._closed = False

    def cut(self):
        """Close every open connection. New ones are still accepted."""
        with self._lock:
            pairs = list(self._pairs)
        for pair in pairs:
            pair.close()

    def drop_next_reply(self, containing=b"", *, cut=True):
        """Let the next request with these bytes reach the server, and lose its reply.

        The connection is then closed, or with `cut=False` left silent. Returns an event that is set once the
        server has answered. A NOSCRIPT answer is let through and not counted, since nothing ran.
        """
        drop = _Drop(containing, cut)
        with self._lock:
            self._drops.append(drop)
        return drop.done

    def hold(self):
        """Pass nothing on, in either direction, until `release`."""
        self._flowing.clear()

    def release(self):
        self._flowing.set()

    @contextlib.contextmanager
    def held(self):
        self.hold()
        try:
            yield
        finally:
            self.release()

    def _accept(self):
        while True:
            client, _ = self._listener.accept()
            if self._closed:
                client.close()
                return
            self.connections += 1
            try:
                pair = _Pair(client, socket.create_connection(("127.0.0.1", self.target_port)))
            except OSError:
                client.close()
                continue
            with self._lock:
                self._pairs.add(pair)
            threading.Thread(target=self._serve, args=(pair,), daemon=True).start()

    def _serve(self, pair):
        replies = threading.Thread(target=self._pump, args=(pair, pair.server, self._reply), daemon=True)
        replies.start()
        self._pump(pair, pair.client, self._request)
        replies.join()
        with self._lock:
            self._pairs.discard(pair)
            pair.client.close()
            pair.server.close()

    def _pump(self, pair, source, forward):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                self._flowing.wait()
                if self.delay:
                    time.sleep(self.delay)
                forward(pair, data)
        pair.close()

    def _request(self, pair, data):
        with self._lock:
            if pair.drop is None:
                pair.drop = next((drop for drop in self._drops if drop.containing in data), None)
                if pair.drop is not None:
                    self._drops.remove(pair.drop)
        pair.server.sendall(data)

    def _reply(self, pair, data):
        with self._lock:
            if pair.drop is not None and not pair.drop.done.is_set() and data.startswith(b"-NOSCRIPT"):
                self._drops.insert(0, pair.drop)
                pair.drop = None
            drop = pair.drop
            if drop is not None and not drop.done.is_set():
                self.dropped += 1
                drop.done.set()
        if drop is None:
            pair.client.sendall(data)
        elif drop.cut:
            pair.close()

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._closed = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()
        self._listener.close()
        release_port(self.port)
        self.cut()
        self.release()


class _Drop:
    def __init__(self, containing, cut):
        self.containing, self.cut, self.done = containing, cut, threading.Event()


class _Pair:
    def __init__(self, client, server):
        self.client, self.server, self.drop = client, server, None
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self):
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
