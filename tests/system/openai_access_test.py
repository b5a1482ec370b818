"""Credentials, quotas, timeouts and the life cycle of the HTTP port."""

import contextlib
import http.client
import json
import shutil
import signal
import ssl

import openai
from grpc import StatusCode

from deploy.fleet.http_client import send_request
from tests.support.openai_test_case import (
    LONG_COMPLETION,
    MODEL_NAME,
    OpenAiTestCase,
    connect_to_port,
    fetch_json,
    format_request,
)
from tests.support.system_test_case import (
    BINARY,
    LONG_RUNNING_REQUEST,
    check_output,
    parse_json_lines,
    wait_until,
)
from tests.system import reload_test

COMPLETIONS_PATH = "/v1/completions"
SHORT_COMPLETION = {"prompt": "a", "max_tokens": 1}
KEYS = "alice one\nbob two\n"


def read_response(connection):
    """Returns the status code and the parsed body of the next response on a socket."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def wait_for_log_record(server, **fields):
    def find_records():
        records = parse_json_lines(server.read_log())
        return [record for record in records if fields.items() <= record.items()]

    [record] = wait_until(find_records)
    return record


class CredentialsTest(OpenAiTestCase):
    def create_tls_context(self, server_identity, client_identity=None):
        context = ssl.create_default_context(cafile=server_identity.certificate_path)
        if client_identity:
            context.load_cert_chain(*client_identity)
        return context

    def test_keys_select_the_grpc_tenant_and_a_reload_revokes_them(self):
        keys_path = self.write_file("keys", KEYS)
        server = self.start_http_server("--api-keys-file", keys_path)
        self.assertEqual(fetch_json(server, "/health")[0], 200)
        for path in ("/v1/models", "/tokenize", COMPLETIONS_PATH, "/missing"):
            status, body = fetch_json(server, path, {})
            self.assertEqual((status, body["error"]["code"]), (401, "invalid_api_key"))
        self.assertEqual(server.get_metric("caravan_refused_calls_total", "unauthenticated"), 4)

        server.create_inference_stub("one").Generate(prompt_token_ids=range(40), max_tokens=1)
        alice, bob = (self.create_client(server, key) for key in ("one", "two"))
        for client, expected_count in [(alice, 39), (bob, 0)]:
            usage = self.complete_text(client, prompt=list(range(40))).usage
            self.assertEqual(usage.prompt_tokens_details.cached_tokens, expected_count)

        keys_path.write_text("alice one\n")
        reload_test.reload_credentials(server)
        self.complete_text(alice)
        with self.assert_api_error(401, "not valid"):
            self.complete_text(bob)

    def test_tls_client_certificates_and_their_reload(self):
        authority, other_authority = (self.create_identity(name) for name in ("ca", "other-ca"))
        identity = self.create_identity("carol", issuer=authority)
        other_identity = self.create_identity("dave", issuer=other_authority)
        server = self.start_http_server(
            *self.tls_flags, "--client-ca", authority.certificate_path, "--log-format", "json"
        )

        def connect_as(client_identity):
            context = self.create_tls_context(self.server_identity, client_identity)
            return self.create_client(server, tls_context=context)

        client = connect_as(identity)
        fields = {"n": 8, "max_tokens": 100, "logprobs": 20, "ignore_eos": True, "request_id": "r"}
        chunks = self.complete_text(client, stream=True, **fields)
        self.assertEqual(sum(len(chunk.choices[0].logprobs.tokens) for chunk in chunks), 800)
        self.assertRegex(wait_for_log_record(server, request_id="r")["tenant"], "^cert:carol:")
        for rejected_client in (
            connect_as(None),
            connect_as(other_identity),
            self.create_client(server),
        ):
            with self.assertRaises(openai.APIConnectionError):
                rejected_client.models.list()

        client.models.list()  # Leaves a connection open.
        shutil.copy(other_authority.certificate_path, authority.certificate_path)
        self.create_identity("server")  # Overwrites the certificate and its key.
        self.assertIn("Reloaded", reload_test.reload_credentials(server))
        connect_as(other_identity).models.list()
        with self.assert_api_error(401, "no longer trusted"):
            client.models.list()

    def test_keyless_port_must_be_on_loopback(self):
        flags = (*self.missing_model_flags, "--http-listen", "0.0.0.0:0")
        self.assert_startup_fails("--http-listen: .* not a loopback.*--trusted-network", *flags)
        self.assert_access_check_passes("--http-listen", "0.0.0.0:0", "--trusted-network")

    def test_web_page_cannot_use_a_keyless_port_but_curl_can(self):
        server = self.start_http_server()
        for headers, expected_status, expected_text in [
            ({"Origin": "http://page.test"}, 403, "--http-allow-origin"),
            ({"Origin": "null"}, 403, "Origin"),
            ({"Host": "rebound.test:8000"}, 403, "--http-allow-host"),
            ({"Content-Type": "text/plain; application/json"}, 415, "Content-Type"),
            ({"Content-Type": "application/x-www-form-urlencoded"}, 415, "Content-Type"),
            ({"Content-Type": ""}, 415, "Content-Type"),
        ]:
            status, body = fetch_json(server, COMPLETIONS_PATH, SHORT_COMPLETION, headers)
            self.assertEqual(status, expected_status, headers)
            self.assertIn(expected_text, body["error"]["message"])
        self.assertEqual(fetch_json(server, "/v1/models", headers={"Host": "a.test"})[0], 403)
        self.assertEqual(server.get_metric("caravan_requests_total"), 0)

        url = f"http://{server.http_address}{COMPLETIONS_PATH}"
        output = check_output("curl", "--noproxy", "*", "-d", json.dumps(SHORT_COMPLETION), url)
        self.assertEqual(json.loads(output)["usage"]["completion_tokens"], 1)

    def test_allowed_origin_passes_the_preflight_and_can_read_responses(self):
        origin = "http://page.test:3000"
        server = self.start_http_server(
            "--http-allow-origin", origin, "--http-allow-host", "a.test"
        )
        for request_origin, expected in [
            (origin, (200, origin)),
            ("http://page.test", (403, None)),
        ]:
            headers = {"Origin": request_origin, "Host": "a.test"}
            connection = http.client.HTTPConnection(server.http_address)
            self.addCleanup(connection.close)
            for method, path in [("OPTIONS", COMPLETIONS_PATH), ("GET", "/v1/models")]:
                connection.request(method, path, headers=headers)
                response = connection.getresponse()
                response.read()
                allowed_origin = response.headers["Access-Control-Allow-Origin"]
                self.assertEqual((response.status, allowed_origin), expected)

    def test_excess_connections_do_not_block_or_disconnect_another_tenant(self):
        server = self.start_http_server(
            *("--api-keys-file", self.write_file("keys", KEYS)),
            command_prefix=("prlimit", "--nofile=200:200"),
        )
        request = format_request("/tokenize", {"prompt": "a"}, "one")
        connection = self.enterContext(connect_to_port(server.http_address))
        for api_key in ("two", "invalid"):
            for _ in range(200):
                connection.sendall(request)
                self.assertEqual(read_response(connection)[0], 200)
                status, _ = read_response(self.open_raw_request(server, "/tokenize", {}, api_key))
                self.assertEqual(status, 400 if api_key == "two" else 401)


class LimitsTest(OpenAiTestCase):
    def test_malformed_requests_get_error_objects(self):
        server = self.start_http_server()
        head = b"POST /v1/completions HTTP/1.1\r\nContent-Type: application/json\r\n"

        def add_head(body):
            return head + b"Content-Length: %d\r\n\r\n" % len(body) + body

        for request, expected_status, expected_text in [
            (b"not HTTP\r\n\r\n", 400, "not valid HTTP"),
            (b"GET /v1/embeddings HTTP/1.1\r\n\r\n", 404, "/v1/chat/completions"),
            (b"GET /v1/completions HTTP/1.1\r\n\r\n", 405, "POST"),
            (head + b"Content-Encoding: gzip\r\n\r\n", 415, "gzip"),
            (head + b"Name: " + b"x" * 20000 + b"\r\n\r\n", 431, "16384"),
            (add_head(b" " * (5 << 20)), 413, "4194304"),
            (add_head(b""), 400, "not valid JSON"),
            (add_head(b'{"prompt": "\xff"}'), 400, "UTF-8"),
            (add_head('{"prompt": "a"}'.encode("utf-16")), 400, "not valid JSON"),
            (add_head(b"[]"), 400, "JSON object"),
            (add_head(b"[" * 100000), 400, "100 levels"),
        ]:
            with connect_to_port(server.http_address) as connection:
                connection.sendall(request)
                status, body = read_response(connection)
            self.assertEqual(status, expected_status, body)
            self.assertIn(expected_text, body["error"]["message"])
        with connect_to_port(server.http_address) as connection:
            connection.sendall(add_head('{\r\n"prompt": "a"}\r\n'.encode("utf-8-sig")))
            self.assertEqual(read_response(connection)[0], 200)

    def test_request_quota_is_shared_with_grpc_and_a_disconnect_releases_it(self):
        server = self.start_http_server("--max-open-requests", 1, "--max-batch-size", 1)
        client, stub = self.create_client(server), server.create_inference_stub()
        for count, stream in enumerate([False, True], start=1):
            body = {**LONG_COMPLETION, "stream": stream}
            with self.open_raw_request(server, COMPLETIONS_PATH, body):
                server.wait_for_metric("caravan_requests_total", count)
                with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "--max-open-requests"):
                    stub.Generate(**SHORT_COMPLETION)
                with self.assert_api_error(429, "--max-open-requests"):
                    self.complete_text(client)
            server.wait_for_metric("caravan_finished_requests_total", count, "cancelled")
        server.wait_for_metric("caravan_open_bytes", 0)
        for _ in range(50):
            self.complete_text(client, max_tokens=1)

    def test_lower_priority_value_is_scheduled_first(self):
        server = self.start_http_server("--max-batch-size", 1)
        with server.suspend_engine_thread():
            long_body = {**LONG_COMPLETION, "stream": True, "priority": 0}
            connection = self.open_raw_request(server, COMPLETIONS_PATH, long_body)
            self.assertTrue(connection.recv(1))  # The headers follow the submission.
            stream = self.complete_text(self.create_client(server), stream=True, priority=-1)
        list(stream)
        self.assertEqual(server.get_metric("caravan_finished_requests_total"), 1)

    def test_incomplete_bodies_and_parsed_json_count_against_the_tenants_memory(self):
        keys_path = self.write_file("keys", KEYS)
        server = self.start_http_server("--api-keys-file", keys_path, "--max-open-size", "8MiB")
        alice, bob = (self.create_client(server, key) for key in ("one", "two"))
        with self.assert_api_error(429, "--max-open-size"):
            self.complete_text(alice, stop=[[]] * 200000)

        request = format_request(COMPLETIONS_PATH, {"prompt": "a" * (3 << 20)}, "one")
        with contextlib.ExitStack() as stack:
            for _ in range(2):
                stack.enter_context(connect_to_port(server.http_address)).sendall(request[:-1])
            wait_until(lambda: server.get_metric("caravan_open_bytes") > 6 << 20)
            with self.assert_rpc_error(StatusCode.RESOURCE_EXHAUSTED, "--max-open-size"):
                server.create_inference_stub("one").Tokenize(text="a" * 20000)
            self.complete_text(bob)
        server.wait_for_metric("caravan_open_bytes", 0)

    def test_unread_output_ends_at_the_memory_limit_or_the_stall_timeout(self):
        body = {**LONG_COMPLETION, "stream": True, "logprobs": 20}
        for flags, reason, outcome in [
            (("--max-open-size", "4MiB"), "over_limit", "resource_exhausted"),
            (("--stall-timeout", 0.2, "--max-batch-size", 1), "stalled", "stalled"),
        ]:
            server = self.start_http_server(*flags, "--log-format", "json")
            with self.open_raw_request(server, COMPLETIONS_PATH, body):
                server.wait_for_metric("caravan_refused_calls_total", 1, reason)
                server.wait_for_metric("caravan_finished_requests_total", 1, "cancelled")
            server.wait_for_metric("caravan_open_bytes", 0)
            wait_for_log_record(server, message="Request finished", outcome=outcome)

    def test_request_id_is_in_the_response_the_error_and_the_log(self):
        server = self.start_http_server("--log-format", "json")
        client = self.create_client(server)
        completion = client.completions.create(
            model=MODEL_NAME, prompt=[[1, 2], [3]], extra_headers={"x-request-id": "from-header"}
        )
        self.assertEqual(completion.id, "cmpl-from-header")
        record = wait_for_log_record(server, request_id="from-header")
        self.assertEqual((record["method"], record["prompt_tokens"]), (COMPLETIONS_PATH, 3))
        self.assertEqual(record["output_tokens"], completion.usage.completion_tokens)

        body = {"prompt": "a", "n": "invalid", "request_id": "a\r\nb"}
        with send_request(server.http_address, COMPLETIONS_PATH, body) as response:
            self.assertEqual(response.headers["x-request-id"], "a%0D%0Ab")
        wait_for_log_record(server, request_id="a\r\nb", outcome="invalid_argument")
        self.assertRegex(self.complete_text(client).id, "^cmpl-[0-9a-f]{32}$")

    def test_drain_finishes_open_requests_and_aborts_streams_that_exceed_the_grace_period(self):
        server = self.start_http_server("--max-batch-size", 1)
        client = self.create_client(server)
        blocking_stream = server.create_inference_stub().GenerateStream(**LONG_RUNNING_REQUEST)
        next(blocking_stream)
        short_stream = self.complete_text(client, stream=True, priority=1, ignore_eos=True)
        long_stream = self.complete_text(client, stream=True, priority=2, **LONG_COMPLETION)

        server.popen.send_signal(signal.SIGTERM)
        server.wait_for_log("Shutting down; 3 open requests")
        self.assertEqual(fetch_json(server, "/health")[0], 503)
        with self.assert_api_error(503, "shutting down"):
            self.complete_text(client)
        blocking_stream.cancel()
        self.assertEqual(list(short_stream)[-1].choices[0].finish_reason, "length")
        next(long_stream)
        server.popen.send_signal(signal.SIGTERM)
        with self.assertRaisesRegex(openai.APIError, "shutting down"):
            list(long_stream)
        self.assertEqual(server.wait_for_exit(), 0)

    def test_bench_command_runs_against_the_http_port(self):
        server = self.start_http_server()
        flags = ("--workload", "batch", "--clients", 4, "--requests", 4, "--runs", 1, "--json")
        report = check_output(BINARY, "bench", "--address", f"http://{server.http_address}", *flags)
        median = json.loads(report)["workloads"][0]["servers"][0]["median"]
        self.assertGreater(median["output_tokens_per_second"], 0)
