"""Model files that are in an unsupported format, or that change during or after loading."""

import ctypes
import json
import os
import subprocess
from pathlib import Path

from tests.support.grpc_stub import TIMEOUT_SECONDS
from tests.support.system_test_case import BINARY, PTRACE_DETACH, SystemTestCase, check_output

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5\n"

# From <sys/ptrace.h>.
PTRACE_TRACEME = 0
PTRACE_SYSCALL = 24


def is_file_mapped(process, path):
    return str(path) in Path(f"/proc/{process.pid}/maps").read_text()


class ModelFilesTest(SystemTestCase):
    def test_error_names_any_file_that_is_an_lfs_pointer(self):
        for name in [
            "config.json",
            "generation_config.json",
            "tokenizer.json",
            "tokenizer_config.json",
            "special_tokens_map.json",
            "chat_template.jinja",
            "model.safetensors",
        ]:
            path = self.model_directory / name
            original_contents = path.read_bytes() if path.exists() else b"{}"
            path.write_text(LFS_POINTER)
            self.assert_startup_fails(f"{name} is a Git LFS pointer.*git lfs pull")
            path.write_bytes(original_contents)

    def test_unsupported_format_is_reported_before_an_unsupported_config(self):
        self.write_file("model/config.json", '{"model_type": "gpt2"}')
        (self.model_directory / "model.safetensors").rename(self.model_directory / "model.gguf")
        self.assert_startup_fails("model.gguf, which is a GGUF file; use the safetensors model")

    def test_adapter_beside_the_base_weights_is_rejected(self):
        self.write_file("model/adapter_config.json", "{}")
        self.assert_startup_fails("adapter_config.json, which is a PEFT adapter")

    def test_unused_tensors_are_listed(self):
        config = json.loads((self.model_directory / "config.json").read_text())
        self.write_file("model/config.json", json.dumps(config | {"num_hidden_layers": 1}))
        self.assert_startup_fails(r"9 tensors unused: .*model\.layers\.1\.mlp\.up_proj\.weight")

    def test_truncation_during_loading_exits_with_the_file_name(self):
        # Removing one byte leaves every page readable, so only the first case raises SIGBUS.
        for remaining_fraction in [0.5, 0.999_999_9]:
            directory = self.temp_directory / f"sharded-{remaining_fraction}"
            check_output(BINARY, "random-model", "--shape", "tiny", "--shards", 2, directory)
            first_shard_path, second_shard_path = sorted(directory.glob("*.safetensors"))
            process = self.start_and_suspend_after_mapping(second_shard_path)
            os.truncate(first_shard_path, int(first_shard_path.stat().st_size * remaining_fraction))
            self.assertEqual(ctypes.CDLL(None).ptrace(PTRACE_DETACH, process.pid, None, None), 0)
            stderr = process.communicate(timeout=TIMEOUT_SECONDS)[1]
            self.assertEqual(process.returncode, 1, stderr)
            self.assertIn(f"{first_shard_path} was truncated", stderr)

    def test_truncation_after_loading_has_no_effect(self):
        weights_path = self.model_directory / "model.safetensors"
        request = {"prompt": "abc", "max_tokens": 8, "logprobs": 1, "sampling": {"temperature": 0}}
        expected_outputs = self.start_server().create_inference_stub().Generate(**request).outputs
        server = self.start_server()
        self.assertFalse(is_file_mapped(server.popen, weights_path))
        os.truncate(weights_path, 0)
        self.assertEqual(
            server.create_inference_stub().Generate(**request).outputs, expected_outputs
        )

    def start_and_suspend_after_mapping(self, weights_path):
        """Starts a server, and steps through its system calls until it maps `weights_path`."""
        ptrace = ctypes.CDLL(None).ptrace
        process = subprocess.Popen(
            [
                str(argument)
                for argument in self.build_serve_command("--model", weights_path.parent)
            ],
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: ptrace(PTRACE_TRACEME, 0, None, None),
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        while True:
            self.assertTrue(os.WIFSTOPPED(os.waitpid(process.pid, 0)[1]))
            if is_file_mapped(process, weights_path):
                return process
            self.assertEqual(ptrace(PTRACE_SYSCALL, process.pid, None, None), 0)
