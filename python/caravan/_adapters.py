"""Loads the adapter of a `LoRARequest` on first use. It runs on the loop thread."""

import asyncio
import os
from typing import cast

from caravan._connection import Connection
from caravan.params import LoRARequest
from caravan.v1 import control_pb2


class AdapterLoader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = asyncio.Lock()
        self._sources_by_name: dict[str, str] = {}

    async def load_if_missing(self, request: LoRARequest) -> None:
        """If the name is loaded from another source, the server's error is raised."""
        name, source = request.lora_name, os.fspath(request.lora_path)
        if not source or self._sources_by_name.get(name) == source:
            return
        async with self._lock:
            if self._sources_by_name.get(name) == source:
                return
            adapters = await self.list_adapters()
            if not any((entry.name, entry.source) == (name, source) for entry in adapters):
                await self.load_adapter(name, source)
            self._sources_by_name[name] = source

    async def load_adapter(self, name: str, source: str) -> control_pb2.Adapter:
        request = control_pb2.LoadAdapterRequest(name=name, source=source)
        response = await self._connection.call_method("LoadAdapter", request)
        return cast(control_pb2.Adapter, response.adapter)

    async def unload_adapter(self, name: str) -> None:
        request = control_pb2.UnloadAdapterRequest(name=name)
        await self._connection.call_method("UnloadAdapter", request)
        self._sources_by_name.pop(name, None)

    async def list_adapters(self) -> list[control_pb2.Adapter]:
        request = control_pb2.ListAdaptersRequest()
        return list((await self._connection.call_method("ListAdapters", request)).adapters)
