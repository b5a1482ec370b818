"""Caravan's Python API: `LLM` starts a private server, and `Client` calls a running one."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from caravan._api import *  # noqa: F403
else:
    # The import is deferred, because the `caravan` command imports this package and needs no gRPC.
    def __getattr__(name: str) -> object:
        if name[0].isupper() or name == "__all__":
            api = importlib.import_module("caravan._api")
            if hasattr(api, name):
                return getattr(api, name)
        raise AttributeError(f"module 'caravan' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
