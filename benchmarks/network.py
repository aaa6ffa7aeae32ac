"""Distance between Redis and its clients."""

import socket
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit

from benchmarks.lab import Lab


def add_delay(lab: Lab, round_trip: float = 0.001) -> None:
    """Puts a proxy before the lab's server, which holds what it reads for half the round trip."""
    upstream = ("127.0.0.1", urlsplit(lab.url).port)
    listener = lab.enter_context(socket.create_server(("127.0.0.1", 0)))

    def relay(source: socket.socket, sink: socket.socket) -> None:
        with source, suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while data := source.recv(1 << 18):
                time.sleep(round_trip / 2)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept() -> None:
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(upstream)
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=relay, args=pair, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    lab.url = f"redis://127.0.0.1:{listener.getsockname()[1]}/0"
