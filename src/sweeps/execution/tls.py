"""Temporary TLS keys for a Dask cluster, with connections that fail independently of each other."""

import ssl
from collections.abc import Buffer
from contextlib import suppress
from typing import Any, override

from distributed import Security

_UNUSED_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class _IsolatedSocket(ssl.SSLSocket):
    """Clears OpenSSL's error queue before each read and write, as OpenSSL requires and CPython omits (gh-148594).

    A dead peer leaves an error in the thread's queue, which other connections then raise as their own. Thus one ended
    job could disconnect the client or another worker.
    """

    @override
    def read(self, *arguments: Any, **keywords: Any) -> bytes:
        _clear_error_queue()
        return super().read(*arguments, **keywords)

    @override
    def send(self, data: Buffer, flags: int = 0) -> int:
        _clear_error_queue()
        return super().send(data, flags)


class IsolatedSecurity(Security):
    @override
    def get_connection_args(self, role: str) -> dict[str, Any]:
        return _isolate_sockets(super().get_connection_args(role))

    @override
    def get_listen_args(self, role: str) -> dict[str, Any]:
        return _isolate_sockets(super().get_listen_args(role))


def _clear_error_queue() -> None:
    with suppress(ssl.SSLError):  # `ssl` has no function for this, but clears the queue on rejecting a cipher list
        _UNUSED_CONTEXT.set_ciphers("")


def _isolate_sockets(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["ssl_context"].sslsocket_class = _IsolatedSocket
    return arguments
