"""Compares the binary with transformers 5 on models that transformers 4 and 5 saved."""

import functools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.compatibility import save_models
from tests.support.system_test_case import SystemTestCase

PROMPT = save_models.TEXT + "Hi</s>user <think> at dawn<|im_end|>\n"
FINISH_REASON_STOP = 1
# The mean absolute error against fp32, relative to that of transformers in bf16.
MAX_ERROR_RATIO = 1.5
IMPORT_PATH_BY_VERSION = {4: os.environ["CARAVAN_TRANSFORMERS_4"], 5: ""}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


@functools.cache
def save_models_with_version(major_version):
    """Returns a temporary directory with one subdirectory for each case."""
    output_directory = tempfile.TemporaryDirectory()
    result = subprocess.run(
        [sys.executable, "-m", save_models.__name__, output_directory.name],
        env={**os.environ, "PYTHONPATH": IMPORT_PATH_BY_VERSION[major_version]},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert Path(output_directory.name, "version").read_text().startswith(f"{major_version}.")
    return output_directory


def load_reference_model(directory, dtype):
    has_fp16_variant = any(directory.glob("model.fp16*"))
    model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        directory,
        dtype=dtype,
        variant="fp16" if has_fp16_variant else None,
        output_loading_info=True,
    )
    assert not any(loading_info.values()), loading_info
    return model


def compute_prompt_logprobs(model, token_ids):
    input_ids = torch.tensor(token_ids)
    with torch.inference_mode():
        logits = model(input_ids[None]).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, input_ids[1:, None])[:, 0]


def collect_eos_token_ids(*sources):
    token_ids = set()
    for source in sources:
        value = source.eos_token_id
        token_ids.update(value if isinstance(value, list) else [value])
    return token_ids - {None}


class SavedModelTest(SystemTestCase):
    def check_saved_model(self, major_version, case_name):
        directory = Path(save_models_with_version(major_version).name, case_name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
        model = load_reference_model(directory, torch.float32)
        stub = self.start_server("--model", directory).create_inference_stub()

        token_ids = tokenizer.encode(PROMPT)
        self.assertEqual(list(stub.Tokenize(text=PROMPT).token_ids), token_ids)
        self.assertEqual(stub.Detokenize(token_ids=token_ids).text, tokenizer.decode(token_ids))

        eos_token_ids = collect_eos_token_ids(model.config, model.generation_config, tokenizer)
        self.assertEqual(set(stub.GetModelInfo().eos_token_ids), eos_token_ids)
        for token_id in eos_token_ids:
            sampling = {"logit_bias": {token_id: 100}}
            output = stub.Generate(prompt="a", max_tokens=3, sampling=sampling).outputs[0]
            self.assertEqual(output.finish_reason, FINISH_REASON_STOP)

        response = stub.Generate(prompt=PROMPT, max_tokens=1, prompt_logprobs=0)
        entries = response.prompt_logprobs
        self.assertEqual([entry.token_id for entry in entries], token_ids[1:])
        fp32_logprobs = compute_prompt_logprobs(model, token_ids)
        bf16_model = load_reference_model(directory, torch.bfloat16)
        bf16_error = (compute_prompt_logprobs(bf16_model, token_ids) - fp32_logprobs).abs().mean()
        error = (torch.tensor([entry.logprob for entry in entries]) - fp32_logprobs).abs().mean()
        print(f"error ratio {error / bf16_error:.2f}", end=" ", file=sys.stderr)
        self.assertLessEqual(error / bf16_error, MAX_ERROR_RATIO)


def add_saved_model_test(major_version, case_name):
    test_name = f"test_v{major_version}_{case_name}"
    setattr(
        SavedModelTest, test_name, lambda self: self.check_saved_model(major_version, case_name)
    )


for version in IMPORT_PATH_BY_VERSION:
    for name in save_models.SAVE_FUNCTIONS:
        add_saved_model_test(version, name)


class RejectedModelTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        self.model = save_models.build_model()
        self.model_directory = self.temp_directory / "saved"
        save_models.build_byte_level_tokenizer().save_pretrained(self.model_directory)

    def test_adapter_is_rejected_alone_and_beside_base_weights(self):
        save_models.attach_lora_adapter(self.model).save_pretrained(self.model_directory)
        self.assert_startup_fails("adapter_config.json, which is a PEFT adapter.*merge_and_unload")
        save_models.build_model().save_pretrained(self.model_directory)
        self.assert_startup_fails("adapter_config.json, which is a PEFT adapter.*merge_and_unload")

    def test_unmerged_lora_tensors_are_rejected(self):
        tensors = save_models.attach_lora_adapter(self.model).state_dict()
        weights_path = self.model_directory / "model.safetensors"
        save_models.save_tensors(self.model.config, tensors, weights_path)
        self.assert_startup_fails("belongs to a LoRA adapter")

    def test_pytorch_weights_load_after_the_suggested_conversion(self):
        self.model.config.save_pretrained(self.model_directory)
        torch.save(self.model.state_dict(), self.model_directory / "pytorch_model.bin")
        self.assert_startup_fails("pytorch_model.bin, which is a PyTorch pickle.*save_pretrained")
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model_directory)
        model.save_pretrained(self.model_directory)
        self.start_server()

    def test_tensors_of_a_removed_layer_are_listed(self):
        self.model.config.num_hidden_layers = 1
        self.model.save_pretrained(self.model_directory)
        self.assert_startup_fails(r"9 tensors unused: model\.layers\.1\.input_layernorm\.weight")
