"""A model in a private server, with the interface of TensorRT-LLM's and vLLM's `LLM`."""

import math
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from caravan._event_loop import get_loop, run_coroutine
from caravan._server_process import ServerProcess
from caravan.client import Client
from caravan.errors import ServerStartError

# These would lock the LLM out of its own server, or stop it from monitoring the process.
_RESERVED_FLAGS = ("api_keys_file", "control_keys_file", "tls_cert", "log_format", "parent_pid")


@dataclass(kw_only=True, slots=True)
class KvCacheConfig:
    """The fields of TensorRT-LLM's class that have an equivalent flag."""

    enable_block_reuse: bool | None = None
    free_gpu_memory_fraction: float | None = None
    max_tokens: int | None = None
    tokens_per_block: int | None = None
    host_cache_size: int | None = None
    max_attention_window: Sequence[int] | None = None
    dtype: str = "auto"
    event_buffer_max_size: int = 0  # In blocks. 0 keeps the server's default.


class LLM(Client):
    """Starts `caravan serve` for `model`, a directory or a Hugging Face repository id.

    The server listens on Unix sockets that only this user can reach. It stops on `shutdown`, when
    this object is garbage-collected, and when this process ends for any reason.

    `flags` are the flags of `caravan serve`, with underscores: `max_seq_len=4096`. A list repeats
    a flag, and a dict repeats it with KEY=VALUE. `enable_prefix_caching` is vLLM's name for
    `enable_block_reuse`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        enable_block_reuse: bool | None = None,
        enable_prefix_caching: bool | None = None,
        kv_cache_config: KvCacheConfig | Mapping[str, Any] | None = None,
        **flags: object,
    ) -> None:
        flags = _merge_flags(
            {"model": os.fspath(model), **flags},
            _convert_block_reuse(enable_block_reuse),
            _convert_block_reuse(enable_prefix_caching),
            _convert_kv_cache_config(kv_cache_config),
        )
        if flags.get("no_block_reuse") is False:  # The flag excludes others even if it is false.
            del flags["no_block_reuse"]
        for name in _RESERVED_FLAGS:
            if name in flags:
                raise ServerStartError(
                    f"LLM does not accept {name}; run `caravan serve` and use caravan.Client"
                )
        get_loop()  # Fails in a forked child, before a model is loaded.
        server = self._server = ServerProcess(flags)
        self._server_finalizer = weakref.finalize(self, server.stop)
        addresses = server.addresses
        super().__init__(addresses["Listening"], addresses.get("Control port"), api_key="")
        self._inference.get_exit_reason = self._control.get_exit_reason = server.get_exit_reason
        self.metrics_address = addresses["Metrics"]
        self.http_address = addresses.get("HTTP")
        try:
            run_coroutine(self._monitor.start_recording_events())
        except BaseException:
            self.shutdown()
            raise

    @property
    def server_pid(self) -> int:
        return self._server.pid

    def shutdown(self) -> None:
        """Cancels the open requests, and waits until the server has exited."""
        super().shutdown()
        self._server_finalizer()


def _merge_flags(*flag_sets: Mapping[str, object]) -> dict[str, object]:
    merged_flags: dict[str, object] = {}
    for flags in flag_sets:
        for name, value in flags.items():
            if value is not None and merged_flags.setdefault(name, value) != value:
                raise ServerStartError(
                    f"the arguments set {name} to both {merged_flags[name]!r} and {value!r}"
                )
    return merged_flags


def _convert_block_reuse(is_enabled: bool | None) -> dict[str, object]:
    return {} if is_enabled is None else {"no_block_reuse": not is_enabled}


def _convert_kv_cache_config(config: KvCacheConfig | Mapping[str, Any] | None) -> dict[str, object]:
    if config is None:
        return {}
    if isinstance(config, Mapping):
        config = KvCacheConfig(**config)
    windows = set(config.max_attention_window or ())
    if len(windows) > 1:
        raise ServerStartError(
            f"max_attention_window must be the same for all layers, not {sorted(windows)}"
        )
    tokens_per_block, num_blocks = config.tokens_per_block, None
    if config.max_tokens is not None:
        tokens_per_block = tokens_per_block or 32  # TensorRT-LLM's default.
        num_blocks = math.ceil(config.max_tokens / tokens_per_block)
    return {
        **_convert_block_reuse(config.enable_block_reuse),
        "kv_cache_memory_fraction": config.free_gpu_memory_fraction,
        "kv_cache_blocks": num_blocks,
        "tokens_per_block": tokens_per_block,
        "host_cache_size": config.host_cache_size or None,
        "max_attention_window": min(windows, default=None),
        "kv_cache_dtype": None if config.dtype == "auto" else config.dtype,
        "event_buffer_size": config.event_buffer_max_size or None,
    }
