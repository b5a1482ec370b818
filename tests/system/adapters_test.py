"""LoRA adapters through the flags, the HTTP port, the commands and TensorRT-LLM's protocol."""

import json

from grpc import StatusCode

from tests.support.openai_test_case import MODEL_NAME, OpenAiTestCase
from tests.support.random_adapter import write_random_adapter
from tests.support.system_test_case import BINARY, check_output, parse_json_lines

PROMPT_TOKEN_IDS = list(range(40))


class AdaptersTest(OpenAiTestCase):
    def setUp(self):
        super().setUp()
        self.paths = {
            name: write_random_adapter(self.model_directory, self.temp_directory / name, 64, seed)
            for seed, name in enumerate(("one", "two"))
        }
        self.lora_flags = [f"--lora={name}={path}" for name, path in self.paths.items()]

    def generate(self, server, adapter):
        return server.create_inference_stub().Generate(
            prompt_token_ids=PROMPT_TOKEN_IDS, max_tokens=8, logprobs=0, adapter=adapter
        )

    def test_http_and_batch_select_the_adapter_by_model(self):
        server = self.start_http_server(*self.lora_flags)
        client = self.create_client(server)
        self.assertEqual(
            [(model.id, model.parent) for model in client.models.list()],
            [(MODEL_NAME, None), ("one", MODEL_NAME), ("two", MODEL_NAME)],
        )
        self.assertEqual(client.models.retrieve("two").id, "two")
        fields = {"prompt": PROMPT_TOKEN_IDS, "max_tokens": 8, "temperature": 0, "logprobs": 0}
        logprobs = {}
        for name, adapter in ((MODEL_NAME, ""), ("one", "one"), ("two", "two")):
            completion = client.completions.create(model=name, **fields)
            self.assertEqual(completion.model, name)
            logprobs[name] = completion.choices[0].logprobs.token_logprobs
            expected_logprob = self.generate(server, adapter).outputs[0].logprobs[0].logprob
            self.assertAlmostEqual(logprobs[name][0], expected_logprob, places=5)
        self.assertEqual(len({values[0] for values in logprobs.values()}), 3)
        with self.assert_api_error(404, "/v1/models lists", "model"):
            client.completions.create(model="three", **fields)

        input_path = self.write_file("in.jsonl", json.dumps({"model": "two", **fields}))
        output_path = self.temp_directory / "out.jsonl"
        flags = self.build_serve_flags(*self.lora_flags)
        check_output(BINARY, "batch", "-i", input_path, "-o", output_path, *flags)
        body = parse_json_lines(output_path.read_text())[0]["response"]["body"]
        self.assertEqual(body["choices"][0]["logprobs"]["token_logprobs"], logprobs["two"])

    def test_config_file_repeats_lora_and_commands_select_an_adapter(self):
        lines = [f'lora = "{name}={path}"' for name, path in self.paths.items()]
        server = self.start_server("--config", self.write_file("caravan.toml", "\n".join(lines)))
        stub = server.create_inference_stub()
        self.assertEqual(list(stub.GetModelInfo().adapters), ["one", "two"])
        address_flags = ("--address", server.client_address)
        command = (BINARY, "generate", *address_flags, "--max-tokens", 8, "a")
        text = stub.Generate(prompt="a", max_tokens=8, adapter="one").outputs[0].text
        self.assertNotEqual(text, stub.Generate(prompt="a", max_tokens=8).outputs[0].text)
        self.assertEqual(check_output(*command, "--adapter", "one").strip(), text.strip())

        events = server.create_control_stub().SubscribeKvEvents()
        self.addCleanup(events.cancel)
        check_output(BINARY, "bench", *address_flags, "--workload=solo", "--adapter=one,two")
        names = set()
        while not {"one", "two"} <= names:
            names.update(event.stored.adapter_name for event in next(events).events)

    def test_trtllm_selects_an_adapter_by_id_and_labels_its_blocks(self):
        server = self.start_server(*self.lora_flags)
        adapter_id = server.create_control_stub().ListAdapters().adapters[1].id
        stub = server.create_trtllm_stub()
        fields = {"tokenized": {"input_token_ids": PROMPT_TOKEN_IDS}, "max_tokens": 8}
        *_, response = stub.Generate(lora_config={"task_id": adapter_id}, **fields)
        expected_token_ids = self.generate(server, "two").outputs[0].token_ids
        self.assertEqual(list(response.complete.output_token_ids), list(expected_token_ids))
        events = stub.SubscribeKvEvents()
        self.addCleanup(events.cancel)
        self.assertEqual(next(events).events[-1].stored.blocks[0].lora_id, adapter_id)
        with self.assert_rpc_error(StatusCode.NOT_FOUND, "no loaded adapter has the id 1"):
            list(stub.Generate(lora_config={"task_id": 1}, **fields))

    def test_only_a_control_key_loads_and_unloads(self):
        client_key, control_key = "a" * 32, "b" * 32
        server = self.start_server(
            "--lora-memory=8MiB",
            *("--api-keys-file", self.write_file("client-keys", f"alice {client_key}")),
            *("--control-keys-file", self.write_file("control-keys", control_key)),
        )
        source = str(self.paths["one"])
        with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
            server.create_control_stub(client_key).LoadAdapter(name="one", source=source)
        server.create_control_stub(control_key).LoadAdapter(name="one", source=source)
        with self.assert_rpc_error(StatusCode.UNAUTHENTICATED):
            server.create_control_stub(client_key).UnloadAdapter(name="one")
        model_info = server.create_inference_stub(client_key).GetModelInfo()
        self.assertEqual(list(model_info.adapters), ["one"])

    def test_startup_errors_name_the_flag_or_the_adapter(self):
        self.assert_startup_fails("PEFT adapter; pass it to --lora", "--model", self.paths["one"])
        self.assert_startup_fails('adapter "x": .* is neither a directory', "--lora", "x=missing")
        self.assert_startup_fails("--lora-memory is 1 MiB", *self.lora_flags, "--lora-memory=1MiB")
