"""A dynamic gRPC stub that is built from the .proto files, with no generated code."""

import functools
import os
import subprocess

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from deploy.fleet.fleet import REPOSITORY_ROOT

TIMEOUT_SECONDS = 120


@functools.cache
def load_descriptor_pool():
    proto_directory = REPOSITORY_ROOT / "proto"
    proto_paths = [
        str(path.relative_to(proto_directory)) for path in proto_directory.rglob("*.proto")
    ]
    flags = [f"-I{proto_directory}", "--include_imports", "--descriptor_set_out=/dev/stdout"]
    descriptor_set = subprocess.check_output(
        [os.environ.get("PROTOC", "protoc"), *flags, *proto_paths]
    )
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString(descriptor_set).file:
        pool.Add(file)
    return pool


def open_channel(address, credentials=None, small_window=False, grpc_module=grpc):
    """Opens a channel with its own TCP connection.

    With `small_window`, HTTP/2 flow control accepts only 64 KiB of unread data.
    `grpc_module` is `grpc` or `grpc.aio`.
    """
    options = [
        ("grpc.use_local_subchannel_pool", 1),
        ("grpc.enable_http_proxy", 0),
        ("grpc.max_receive_message_length", -1),
        ("grpc.http2.bdp_probe", int(not small_window)),
    ]
    if credentials is None:
        return grpc_module.insecure_channel(address, options)
    return grpc_module.secure_channel(address, credentials, options)


class Stub:
    """Exposes each RPC as a method that takes the request's fields as keyword arguments."""

    def __init__(self, address, service_name, api_key=None, **channel_options):
        self.channel = open_channel(address, **channel_options)
        self.service = load_descriptor_pool().FindServiceByName(service_name)
        self.metadata = [] if api_key is None else [("authorization", f"Bearer {api_key}")]

    def __getattr__(self, method_name):
        return functools.partial(self.call_method, method_name)

    def call_method(self, method_name, /, timeout=TIMEOUT_SECONDS, as_stream=False, **fields):
        """With `as_stream`, a unary response is not read until the caller iterates."""
        method = self.service.methods_by_name[method_name]
        request_class = message_factory.GetMessageClass(method.input_type)
        response_class = message_factory.GetMessageClass(method.output_type)
        as_stream |= method.server_streaming
        create_rpc = self.channel.unary_stream if as_stream else self.channel.unary_unary
        rpc = create_rpc(
            self._get_path(method_name), request_class.SerializeToString, response_class.FromString
        )
        return rpc(request_class(**fields), timeout=timeout, metadata=self.metadata)

    def send_bytes(self, method_name, payload, **call_options):
        """Calls a unary method with `payload` as the serialized request."""
        rpc = self.channel.unary_unary(self._get_path(method_name))
        return rpc(payload, timeout=TIMEOUT_SECONDS, metadata=self.metadata, **call_options)

    def _get_path(self, method_name):
        return f"/{self.service.full_name}/{method_name}"
