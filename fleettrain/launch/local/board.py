"""Where the launchers of several hosts post how they are doing. The first host serves it."""

import http.client
import json
import secrets
import threading
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any


class Board(ThreadingHTTPServer):
    """One attempt's board. Once every host has posted, no other launcher can take its place."""

    request_queue_size = 1024

    def __init__(self, port: int, nodes: int, job: str) -> None:
        super().__init__(("", port), _Handler)
        self._nodes, self._lock = nodes, threading.Lock()
        self._posts: dict[int, list[str]] = {}
        self._header = {"job": job, "attempt": secrets.token_hex(8)}
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def answer(self, header: object, node: int, launcher: str, text: str) -> bytes:
        """Take a post if it has this board's header, and return the header and all posts."""
        with self._lock:
            ours = header == self._header and node in range(self._nodes)
            if ours and (len(self._posts) < self._nodes or self._posts[node][0] == launcher):
                self._posts[node] = [str(launcher), str(text)]
            return json.dumps([self._header, self._posts]).encode()


class _Handler(BaseHTTPRequestHandler):
    server: Board
    timeout = 5

    def do_POST(self) -> None:
        with suppress(ValueError, TypeError, OSError, RecursionError):
            request = self.rfile.read(int(self.headers["Content-Length"]) % 4096)
            answer = self.server.answer(*json.loads(request))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer)

    def log_message(self, *_: object) -> None:
        pass


def post(address: str, *request: object) -> tuple[dict[str, Any], dict[int, list[str]]]:
    """Call `Board.answer` at `address`. Both results are empty if no board answers."""
    connection = http.client.HTTPConnection(address, timeout=2)
    failures = OSError, http.client.HTTPException, ValueError, TypeError, AttributeError
    with suppress(*failures), closing(connection):
        connection.request("POST", "/", json.dumps(request))
        header, posts = json.loads(connection.getresponse().read(2**22))
        return dict(header), {int(node): [str(a), str(b)] for node, (a, b) in posts.items()}
    return {}, {}
