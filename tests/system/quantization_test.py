"""Quantized weights in the real binary: the flag, the log and the reported type."""

import shutil

from deploy.fleet.fleet import REPOSITORY_ROOT
from tests.support.system_test_case import BINARY, SystemTestCase, check_output

GPTQ_DIRECTORY = REPOSITORY_ROOT / "tests/data/quantized/gptq_act_order"


class QuantizationTest(SystemTestCase):
    def assert_serves(self, expected_dtype, expected_log, *flags):
        server = self.start_server(*flags)
        response = server.create_inference_stub().Generate(
            prompt="a", max_tokens=3, ignore_eos=True
        )
        self.assertEqual(response.usage.output_tokens, 3)
        state = server.create_control_stub().GetServerState()
        self.assertEqual(state.settings.weight_dtype, expected_dtype)
        self.assertIn(expected_log, server.read_log())

    def test_unquantized_checkpoint_is_quantized_only_on_request(self):
        self.assert_serves("bf16", "Using bf16 weights")
        self.assert_serves("fp8", "fp8 weights (quantized at load time)", "--weight-dtype", "fp8")

    def test_quantized_checkpoint_is_kept_or_dequantized_but_never_requantized(self):
        directory = self.temp_directory / "gptq"
        check_output(BINARY, "random-model", "--config", GPTQ_DIRECTORY / "config.json", directory)
        shutil.copytree(GPTQ_DIRECTORY, directory, dirs_exist_ok=True)
        self.model_directory = directory
        self.assert_serves("int4", "int4 weights (gptq)", "--weight-dtype", "auto")
        self.assert_serves("bf16", "dequantized from gptq", "--weight-dtype", "bf16")
        self.assert_startup_fails(
            "--weight-dtype is int8, but .* already quantized to int4", "--weight-dtype", "int8"
        )
