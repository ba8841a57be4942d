"""Local sockets that lead to pods through the API server, for a controller outside the cluster.

The official client's forwarder buffers without bound and has no timeout, so this uses `websockets`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from roost import _core
from roost.job._errors import import_optional
from roost.job.kubernetes._api import REQUEST_SECONDS, Api, failure

_T = TypeVar("_T")

_CHUNK = 1 << 18
_STALL_SECONDS = 60
# Each message begins with its channel, and each channel with the port's number.
_DATA_CHANNEL = b"\0"
_PORT_BYTES = 2


class Forward:
    """Each connection to `address` gets a tunnel of its own, so dialling again mends a break."""

    def __init__(self, api: Api, pod: str, port: int) -> None:
        name = f"roost-{_core.random_id():016x}"
        self.address = f"ipc://@{name}"
        self._target = api, pod, port
        self._server = _run(asyncio.start_unix_server(self._serve, f"\0{name}", limit=_CHUNK))

    def close(self) -> None:
        """Connections that are open go on until either side ends them."""
        _event_loop().call_soon_threadsafe(self._server.close)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Whatever fails, the caller sees a connection that has broken.
        with contextlib.closing(writer), contextlib.suppress(Exception):
            peer = writer.get_extra_info("socket").getsockopt(
                socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII")
            )
            if struct.unpack("iII", peer)[1] != os.geteuid():  # A tunnel uses our credentials.
                return
            tunnel = await _open_tunnel(*self._target)
            upload = asyncio.create_task(_upload(reader, tunnel))
            try:
                await _download(tunnel, writer)
            finally:
                upload.cancel()
                tunnel.transport.abort()


def check_tunnel(api: Api, pod: str, port: int) -> None:
    """Opens a tunnel and drops it, to raise the error that a `Forward` would hide."""

    async def check() -> None:
        (await _open_tunnel(api, pod, port)).transport.abort()

    _run(check())


# Each copy reads only after the other side has taken what came before, which bounds the memory.
async def _upload(reader: asyncio.StreamReader, tunnel: Any) -> None:
    """Its end closes the tunnel, which ends the download once that has passed on what came."""
    with contextlib.suppress(Exception):
        while data := await reader.read(_CHUNK):
            await asyncio.wait_for(tunnel.send(_DATA_CHANNEL + data), _STALL_SECONDS)
        await asyncio.wait_for(tunnel.close(), _STALL_SECONDS)
    tunnel.transport.abort()


async def _download(tunnel: Any, writer: asyncio.StreamWriter) -> None:
    to_skip = _PORT_BYTES
    async for message in tunnel:
        if message[:1] == _DATA_CHANNEL:
            writer.write(message[1 + to_skip :])
            to_skip = max(0, to_skip - (len(message) - 1))
            await writer.drain()


async def _open_tunnel(api: Api, pod: str, port: int) -> Any:
    websockets = import_optional("websockets", "'websockets>=15'")

    class Connect(websockets.connect):  # type: ignore[misc, name-defined]
        def process_redirect(self, error: Exception) -> Exception:
            return error  # The credentials are for this server alone.

    url = "ws" + api.url("pods", pod, "portforward", ports=port).removeprefix("http")
    try:
        return await Connect(
            url,
            # Renewing them may run a program, which must not hold up the other tunnels.
            additional_headers=await asyncio.to_thread(api.credentials),
            subprotocols=["v4.channel.k8s.io"],
            proxy=api.proxy,
            open_timeout=REQUEST_SECONDS,
            compression=None,
            # Apart from the program's loggers, since the library logs the credentials at DEBUG.
            logger=logging.Logger("roost.port_forward", logging.WARNING),
            ping_interval=None,  # The controller hangs up on a host whose heartbeats stop.
            **(_tls_options(api.configuration) if url.startswith("wss") else {}),
        )
    except websockets.InvalidStatus as error:
        raise failure(error.response.status_code, bytes(error.response.body)) from None
    except (websockets.WebSocketException, OSError, asyncio.TimeoutError) as error:
        raise ConnectionError(f"cannot forward a port of the pod {pod}: {error}") from None


def _tls_options(settings: Any) -> dict[str, Any]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not settings.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif settings.ssl_ca_cert:
        context.load_verify_locations(settings.ssl_ca_cert)
    else:
        context.load_default_certs()
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file)
    name = settings.tls_server_name
    return {"ssl": context, **({"server_hostname": name} if name else {})}


def _run(call: Coroutine[Any, Any, _T]) -> _T:
    return asyncio.run_coroutine_threadsafe(call, _event_loop()).result()


class _DaemonThreads(ThreadPoolExecutor):
    """Python's own pools refuse work once the main thread has returned."""

    def submit(self, call: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        future: Future[_T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call(*args, **kwargs))
                except Exception as error:
                    future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One thread serves all tunnels of the process."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonThreads())
    threading.Thread(target=loop.run_forever, name="roost-port-forward", daemon=True).start()
    return loop
