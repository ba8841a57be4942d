"""Local sockets that lead to pods through the API server, for a controller outside the cluster.

The client's own forwarder buffers without bound and has no timeout, so only its settings are used.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import ssl
import struct
import threading

from roost import _core
from roost.job._kubernetes_api import REQUEST_SECONDS, Api, failure, from_extra

_CHUNK = 1 << 18
_RETRY_SECONDS = 0.1
_BINARY, _CLOSE, _PING, _PONG = 2, 8, 9, 10
# Each message begins with its channel, and each channel with the port's number.
_DATA_CHANNEL = b"\0"
_PORT_BYTES = 2
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def open_tunnel(api: Api, pod: str, port: int) -> socket.socket:
    """A websocket to the pod's port, just after its handshake."""
    websocket, settings = from_extra("websocket"), api.configuration
    url = "ws" + api.url("pods", pod, "portforward", ports=port).removeprefix("http")
    tls = {
        "cert_reqs": ssl.CERT_REQUIRED if settings.verify_ssl else ssl.CERT_NONE,
        "check_hostname": settings.verify_ssl,
        "ca_certs": settings.ssl_ca_cert,
        "certfile": settings.cert_file,
        "keyfile": settings.key_file,
        "server_hostname": settings.tls_server_name,
    }
    proxy = from_extra("kubernetes.stream.ws_client").websocket_proxycare({}, settings, url, None)
    try:
        opened: socket.socket = websocket.create_connection(
            url,
            timeout=REQUEST_SECONDS,
            header=api.credentials(),
            subprotocols=["v4.channel.k8s.io"],
            sslopt={name: value for name, value in tls.items() if value is not None},
            redirect_limit=0,
            **proxy,
        ).sock
    except websocket.WebSocketBadStatusException as error:
        raise failure(error.status_code, getattr(error, "resp_body", None)) from None
    except (websocket.WebSocketException, OSError) as error:
        raise ConnectionError(f"cannot forward a port of the pod {pod}: {error}") from None
    return opened


class Forward:
    """Each connection to `address` gets a tunnel of its own, so to dial again mends a break."""

    def __init__(self, api: Api, pod: str, port: int) -> None:
        name = f"roost-{_core.random_id():016x}"
        self.address = f"ipc://@{name}"
        self._target = api, pod, port
        self._closed = threading.Event()
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"\0{name}")
        self._listener.listen()
        threading.Thread(target=self._accept, name=f"forward to {pod}", daemon=True).start()

    def close(self) -> None:
        """Connections that are open go on until either side ends them."""
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with self._listener:
            while not self._closed.is_set():
                try:
                    self._accept_one()
                except (OSError, RuntimeError):  # Out of descriptors or threads, for now.
                    self._closed.wait(_RETRY_SECONDS)

    def _accept_one(self) -> None:
        local, _ = self._listener.accept()
        try:
            threading.Thread(target=self._serve, args=(local,), daemon=True).start()
        except RuntimeError:
            local.close()
            raise

    def _serve(self, local: socket.socket) -> None:
        # Whatever fails, the one who dialled sees a connection that has broken.
        with local, contextlib.suppress(OSError, _core.RoostError):
            peer = local.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
            if struct.unpack("iII", peer)[1] == os.geteuid():  # A tunnel uses our credentials.
                with open_tunnel(*self._target) as remote:
                    _Pump(local, remote).run()


class _Pump:
    """One thread does both directions, because a TLS socket must not be shared by two.

    A side is read only while the other has taken what came before, which bounds the memory.
    """

    def __init__(self, local: socket.socket, remote: socket.socket) -> None:
        self._local, self._remote = local, remote
        self._up, self._down, self._unparsed = bytearray(), bytearray(), bytearray()
        self._to_skip = _PORT_BYTES
        self._channel = b""
        self._is_ending = False

    def run(self) -> None:
        self._local.setblocking(False)
        self._remote.setblocking(False)
        while not self._is_ending or self._up or self._down:
            moves = self._read_local, self._read_remote, self._write_remote, self._write_local
            has_moved = False
            for move in moves:
                with contextlib.suppress(*_WOULD_BLOCK):
                    has_moved |= move()
            if not has_moved and not self._wait():
                return

    def _wait(self) -> bool:
        """False if a side has hung up while the other takes nothing."""
        ready = select.poll()
        for side, read, unsent in (
            (self._local, self._up, self._down),
            (self._remote, self._down, self._up),
        ):
            reads = not read and not self._is_ending
            ready.register(side, select.POLLIN * reads | select.POLLOUT * bool(unsent))
        # Heartbeats bound the life of a tunnel: the controller hangs up on a silent host.
        events = ready.poll(REQUEST_SECONDS * 1000 if self._is_ending else None)
        return bool(events) and all(event & (select.POLLIN | select.POLLOUT) for _, event in events)

    def _read_local(self) -> bool:
        if self._up or self._is_ending:
            return False
        if data := self._local.recv(_CHUNK):
            self._queue(_BINARY, _DATA_CHANNEL + data)
        else:
            self._queue(_CLOSE, b"")
            self._down.clear()
            self._is_ending = True
        return True

    def _read_remote(self) -> bool:
        if self._down or self._is_ending:
            return False
        data = self._remote.recv(_CHUNK)
        self._is_ending = not data
        self._unparsed += data
        while frame := _take_frame(self._unparsed):
            self._receive(*frame)
        return True

    def _write_remote(self) -> bool:
        return _send(self._remote, self._up)

    def _write_local(self) -> bool:
        return _send(self._local, self._down)

    def _queue(self, opcode: int, payload: bytes) -> None:
        self._up += _frame_header(opcode, len(payload))
        self._up += payload

    def _receive(self, opcode: int, payload: bytes) -> None:
        if opcode == _PING:
            self._queue(_PONG, payload)
        elif opcode == _CLOSE:
            self._up.clear()
            self._is_ending = True
        elif opcode != _PONG:
            if opcode == _BINARY:  # Any other frame continues the last message.
                self._channel, payload = payload[:1], payload[1:]
            if self._channel == _DATA_CHANNEL:
                self._down += payload[self._to_skip :]
                self._to_skip = max(0, self._to_skip - len(payload))


def _send(side: socket.socket, unsent: bytearray) -> bool:
    if not unsent:
        return False
    del unsent[: side.send(unsent)]
    return True


def _frame_header(opcode: int, size: int) -> bytes:
    """Masks guard proxies against a browser's scripts. This one is zero, which costs nothing."""
    mark, width = (size, 0) if size < 126 else (126, 2) if size < 1 << 16 else (127, 8)
    length = size.to_bytes(width, "big") if width else b""
    return bytes([0x80 | opcode, 0x80 | mark]) + length + bytes(4)


def _take_frame(received: bytearray) -> tuple[int, bytes] | None:
    """The opcode and payload of a server's frame (RFC 6455, 5.2), if all of it is there."""
    if len(received) < 2:
        return None
    size = received[1] & 0x7F
    start = {126: 4, 127: 10}.get(size, 2)
    if start > 2:
        size = int.from_bytes(received[2:start], "big")
    if len(received) < start + size:
        return None
    frame = received[0] & 0x0F, bytes(received[start : start + size])
    del received[: start + size]
    return frame
