"""Model and prompt files with unusual paths and encodings."""

import json

from tests.support.file_encodings import BYTE_ORDER_MARK, encode_windows_text
from tests.support.system_test_case import SystemTestCase, run_caravan


class InputFilesTest(SystemTestCase):
    def test_symlinks_spaces_and_windows_json_do_not_change_the_output(self):
        request = {"prompt": "Hello", "max_tokens": 20, "logprobs": 1}
        expected_outputs = self.start_server().create_inference_stub().Generate(**request).outputs

        blob_directory = self.temp_directory / "the blobs"
        result = run_caravan("random-model", "--shape", "tiny", "--shards", 2, blob_directory)
        result.check_returncode()
        self.model_directory = self.temp_directory / "my model"
        self.model_directory.mkdir()
        for blob in blob_directory.iterdir():
            (self.model_directory / blob.name).symlink_to(f"../the blobs/{blob.name}")
            if blob.suffix == ".json":
                text = json.dumps(json.loads(blob.read_text()), indent=1, ensure_ascii=False)
                blob.write_bytes(encode_windows_text(text))
        client = self.start_server().create_inference_stub()
        self.assertEqual(client.Generate(**request).outputs, expected_outputs)

    def test_shard_index_cannot_reference_a_file_outside_the_model_directory(self):
        outside_path = self.temp_directory / "outside"
        (self.model_directory / "model.safetensors").rename(outside_path)
        for shard_path in ["../outside", str(outside_path)]:
            index = {"weight_map": {"model.norm.weight": shard_path}}
            self.write_file("model/model.safetensors.index.json", json.dumps(index))
            self.assert_startup_fails("a shard must be a file inside the model directory")

    def test_byte_order_mark_is_stripped_from_prompts(self):
        server = self.start_server()
        address_flags = ("--address", server.client_address)
        prompts = encode_windows_text('{"prompt": "\\n"}\n{"prompt": "\\n\\n"}')
        bench_flags = ("--prompts", self.write_file("my prompts", prompts), "--max-tokens", 2)
        run_caravan("bench", *bench_flags, *address_flags).check_returncode()
        self.assertEqual(server.get_metric("caravan_prompt_tokens_total"), 3)

        result = run_caravan(
            "generate", "--json", "--max-tokens", 1, *address_flags, input=BYTE_ORDER_MARK + "\n"
        )
        self.assertEqual(json.loads(result.stdout)["usage"]["prompt_tokens"], 1)
        result = run_caravan("generate", *address_flags, input=BYTE_ORDER_MARK)
        self.assertIn("standard input is empty", result.stderr)
