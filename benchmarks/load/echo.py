"""The peer of the load test: gRPC's faster, threaded server, sending each request straight back."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

METHOD = "/echo.Echo/Echo"

if __name__ == "__main__":
    echo: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request)
    }
    service = grpc.method_handlers_generic_handler("echo.Echo", echo)
    server = grpc.server(ThreadPoolExecutor(8), handlers=[service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()  # Until the load test closes the pipe, or dies.
    server.stop(0)
