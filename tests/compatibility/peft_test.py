"""Compares the binary with the installed peft, on adapters that it saves."""

import sys

import peft
import torch
from grpc import StatusCode

from tests.compatibility import save_models, saved_models_test
from tests.support.system_test_case import SystemTestCase

# Each case's fields of LoraConfig, and its arguments of save_pretrained.
SUPPORTED_CASES = {
    "defaults": ({}, {}),
    "all_linear": ({"target_modules": "all-linear", "r": 16, "lora_dropout": 0.1}, {}),
    "lm_head_with_base_copy": ({"target_modules": ["lm_head", "k_proj"]}, {}),
    "embedding_copies": ({"target_modules": ["o_proj"]}, {"save_embedding_layers": True}),
    "exclusions": ({"target_modules": ".*mlp.*_proj", "exclude_modules": ["0.mlp.up_proj"]}, {}),
    "layers": ({"layers_to_transform": 1, "layers_pattern": "layers", "use_rslora": True}, {}),
    "patterns": ({"rank_pattern": {"v_proj": 33, ".*": 2}, "alpha_pattern": {"q_proj": 3}}, {}),
}

# The fields of LoraConfig, by the name that the error must contain.
REJECTED_CASES = {
    "use_dora": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "lora_bias": {"lora_bias": True},
    "init_lora_weights": {"init_lora_weights": "pissa"},
    "trainable_token_indices": {"trainable_token_indices": [3]},
    "layer_replication": {"layer_replication": [(0, 2), (1, 2)]},
    "embed_tokens": {"target_modules": ["embed_tokens"]},
}


class PeftTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        self.model_directory = self.temp_directory / "saved"
        save_models.build_model().save_pretrained(self.model_directory)
        save_models.build_byte_level_tokenizer().save_pretrained(self.model_directory)
        server = self.start_server("--lora-memory=64MiB")
        self.stub, self.control_stub = server.create_inference_stub(), server.create_control_stub()

    def load_new_adapter(self, name, config_fields, save_arguments):
        directory = self.temp_directory / name
        config = peft.LoraConfig(**{"init_lora_weights": False, **config_fields})
        model = peft.get_peft_model(save_models.build_model(), config)
        model.save_pretrained(directory, **save_arguments)
        self.control_stub.LoadAdapter(name=name, source=str(directory))
        return directory

    def compute_peft_logprobs(self, directory, dtype, token_ids):
        base_model = saved_models_test.load_reference_model(self.model_directory, dtype)
        model = peft.PeftModel.from_pretrained(base_model, directory)
        return saved_models_test.compute_prompt_logprobs(model, token_ids)

    def score_prompt(self, adapter, token_ids):
        response = self.stub.Generate(
            prompt_token_ids=token_ids, max_tokens=0, prompt_logprobs=0, adapter=adapter
        )
        return torch.tensor([entry.logprob for entry in response.prompt_logprobs])

    def test_saved_adapters_match_peft(self):
        token_ids = list(self.stub.Tokenize(text=save_models.TEXT).token_ids)
        for name, (config_fields, save_arguments) in SUPPORTED_CASES.items():
            with self.subTest(name):
                directory = self.load_new_adapter(name, config_fields, save_arguments)
                expected = self.compute_peft_logprobs(directory, torch.float32, token_ids)
                bf16_logprobs = self.compute_peft_logprobs(directory, torch.bfloat16, token_ids)
                bf16_error = (bf16_logprobs - expected).abs().mean()
                error_ratio, base_ratio = (
                    (self.score_prompt(adapter, token_ids) - expected).abs().mean() / bf16_error
                    for adapter in (name, "")
                )
                print(f"{name}: error ratio {error_ratio:.2f};", end=" ", file=sys.stderr)
                self.assertLessEqual(error_ratio, saved_models_test.MAX_ERROR_RATIO)
                self.assertGreater(base_ratio, 3 * saved_models_test.MAX_ERROR_RATIO)

    def test_other_variants_are_rejected_by_name(self):
        for index, (key, config_fields) in enumerate(REJECTED_CASES.items()):
            with self.subTest(key), self.assert_rpc_error(StatusCode.INVALID_ARGUMENT, key):
                self.load_new_adapter(f"rejected-{index}", config_fields, {})
