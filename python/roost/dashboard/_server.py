"""Serves the live page and the Prometheus endpoint. Nothing that it offers changes a run."""

from __future__ import annotations

import contextlib
import ipaddress
import math
import socket
import socketserver
import threading
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import parse_qs, urlsplit

from roost._common.errors import InputError
from roost._common.printable import printable
from roost.dashboard import _prometheus
from roost.dashboard._downsampling import Window
from roost.dashboard._page import as_json, live_page
from roost.dashboard._run import Run
from roost.dashboard._view import Zoom, view_of

_BUCKETS = 800
# A long log is read over many requests, so that the page fills while that goes on.
_READING_SECONDS = 1.0


class Dashboard(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, runs: Sequence[Run], host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self._runs = runs
        self._lock = threading.Lock()  # Each request has a thread, and reading changes the runs.
        self.page = live_page()
        address = ipaddress.ip_address(self.socket.getsockname()[0])
        self.is_private = address.is_loopback
        self._names = {"localhost", host.lower()}
        if not self.is_private:
            self._names |= {socket.gethostname().lower(), socket.getfqdn().lower()}
        shown = socket.gethostname() if address.is_unspecified else host
        self.url = f"http://{f'[{shown}]' if ':' in shown else shown}:{self.server_address[1]}/"

    def allows_host(self, host_header: str) -> bool:
        """Guards against DNS rebinding, in which a web site points its own name at this machine.

        That needs a name, so addresses are safe. Any port will do, since a tunnel may change it.
        """
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
            if "@" in host_header:
                return False
            return name in self._names or (
                ipaddress.ip_address(name).is_loopback or not self.is_private
            )
        except ValueError:
            return False

    def views(self, zoom: Zoom) -> bytes:
        with self._lock:
            seconds = _READING_SECONDS / len(self._runs)
            views = [view_of(run, zoom, run.catch_up(seconds)) for run in self._runs]
        return as_json(views).encode()

    def metrics(self) -> bytes:
        with self._lock:
            for run in self._runs:
                run.catch_up()
            return _prometheus.metrics_of(self._runs)


class _Handler(BaseHTTPRequestHandler):
    server: Dashboard
    timeout = 30

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # The tab was closed.
            super().handle()

    def do_GET(self) -> None:
        if not self.server.allows_host(self.headers.get("Host", "")):
            return self._refuse(HTTPStatus.FORBIDDEN, "use the address that the command printed")
        path, _, query = self.path.partition("?")
        try:
            asked = parse_qs(query)
            zoom = Zoom(_BUCKETS, _window(asked.get("steps")), _window(asked.get("time")))
        except ValueError:
            return self._refuse(HTTPStatus.BAD_REQUEST, "a range is two numbers, as in steps=1,9")
        try:
            match path:
                case "/":
                    answer = ("text/html; charset=utf-8", self.server.page)
                case "/views":
                    answer = ("application/json", self.server.views(zoom))
                case "/metrics":
                    answer = (_prometheus.CONTENT_TYPE, self.server.metrics())
                case _:
                    return self._refuse(HTTPStatus.NOT_FOUND, "there are only / and /metrics")
        except (InputError, OSError) as error:
            return self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        return self._send(HTTPStatus.OK, *answer)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged, since a page makes one every two seconds."""

    def _refuse(self, status: HTTPStatus, reason: str) -> None:
        self._send(status, "text/plain; charset=utf-8", f"{printable(reason)}\n".encode())

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.end_headers()
        self.wfile.write(body)


def _window(given: list[str] | None) -> Window:
    if given is None:
        return Window()
    low, high = map(float, given[0].split(","))
    if not -math.inf < low <= high < math.inf:
        raise ValueError
    return Window(low, high)
