"""Interceptors that limit the calls of a gRPC server. This module needs the `grpcio` package."""

from seawall.web.middleware.grpc_async import AsyncGrpcInterceptor
from seawall.web.middleware.grpc_sync import GrpcInterceptor

__all__ = ["AsyncGrpcInterceptor", "GrpcInterceptor"]
