"""Compares proto/trtllm/service.proto with the descriptors that the router is built from."""

import unittest

from smg_grpc_proto.generated import trtllm_service_pb2

from tests.support.grpc_stub import load_descriptor_pool

SERVICE_NAME = "trtllm.TrtllmService"


def get_field_signature(field):
    oneof = field.containing_oneof and field.containing_oneof.name
    return field.name, field.type, field.is_repeated, field.is_packed, field.has_presence, oneof


class WireFormatTest(unittest.TestCase):
    def assert_compatible(self, message, router_message, is_request):
        if message.name == "Unread":  # The placeholder type of fields that are never parsed.
            return
        if is_request:  # Every field must be declared, so that a rejection can name it.
            self.assertCountEqual(
                message.fields_by_name, router_message.fields_by_name, message.name
            )
        for field in message.fields:
            router_field = router_message.fields_by_number[field.number]
            self.assertEqual(
                get_field_signature(field), get_field_signature(router_field), field.full_name
            )
            if field.message_type:
                self.assert_compatible(field.message_type, router_field.message_type, is_request)

    def test_every_served_method_matches_the_router_descriptors(self):
        service = load_descriptor_pool().FindServiceByName(SERVICE_NAME)
        router_service = trtllm_service_pb2.DESCRIPTOR.pool.FindServiceByName(SERVICE_NAME)
        self.assertCountEqual(
            [*service.methods_by_name, "Embed", "GetLoads"], router_service.methods_by_name
        )
        for method in service.methods:
            router_method = router_service.methods_by_name[method.name]
            with self.subTest(method.name):
                self.assertEqual(method.client_streaming, router_method.client_streaming)
                self.assertEqual(method.server_streaming, router_method.server_streaming)
                self.assert_compatible(method.input_type, router_method.input_type, is_request=True)
                self.assert_compatible(
                    method.output_type, router_method.output_type, is_request=False
                )
