"""`Client` with a separate server: addresses, credentials and deadlines."""

import os
from unittest import mock

import grpc
from caravan import CaravanError, Client, RequestTimeoutError, ServerUnavailableError

from tests.support.llm_test_case import LONG_RUNNING_PARAMS, create_params
from tests.support.tls_test_case import TlsTestCase


class ClientTest(TlsTestCase):
    def test_each_port_gets_its_key_over_tls(self):
        server = self.start_server(
            *self.tls_flags,
            *("--api-keys-file", self.write_file("keys", "client-key\n")),
            *("--control-keys-file", self.write_file("control-keys", "control-key\n")),
        )
        addresses = (server.client_address, server.control_address)
        self.enterContext(mock.patch.dict(os.environ, CARAVAN_API_KEY="client-key"))
        credentials = self.create_credentials()
        with Client(*addresses, control_api_key="control-key", credentials=credentials) as client:
            self.assertEqual(client.generate("a", create_params(3)).outputs[0].length, 3)
            self.assertEqual(client.get_server_state().settings.kv_cache_blocks, 256)
        with Client(*addresses, api_key="wrong", credentials=credentials) as client:
            for call in (client.get_model_info, client.get_stats):
                with self.assertRaises(CaravanError) as context:
                    call()
                self.assertEqual(context.exception.code, grpc.StatusCode.UNAUTHENTICATED)

    def test_errors_name_the_address_or_the_missing_argument(self):
        server = self.start_server("--max-batch-size", 1)
        address = server.client_address
        with Client(address) as client, self.assertRaisesRegex(CaravanError, "control_address"):
            client.get_stats()
        with Client(address, address) as client, self.assertRaisesRegex(CaravanError, "kind of"):
            client.get_server_state()
        with Client(address, timeout=0.05) as client, self.assertRaises(RequestTimeoutError):
            client.generate("a", LONG_RUNNING_PARAMS)
        missing_address = f"unix:{self.temp_directory}/missing"
        with self.assertRaisesRegex(ServerUnavailableError, missing_address):
            Client(missing_address).generate("a")
