"""A loopback Hugging Face hub with one repository, for the binary and for huggingface_hub."""

import hashlib
import http.server
import json
import os
import threading
import urllib.parse
from unittest import mock

from tests.support.system_test_case import SystemTestCase

REPO_ID = "owner/model"


def compute_git_object_id(contents):
    return hashlib.sha1(b"blob %d\0" % len(contents) + contents).hexdigest()


class MockHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.files_by_commit = {}
        self.commit_by_ref = {}
        self.requests = []  # Of (method, path).
        self.queued_responses = []  # Of (status code, headers). Each replaces one response.

    def push_commit(self, directory, *refs):
        """Adds a commit with the files of `directory`, moves `refs` to it, and returns its hash."""
        commit = compute_git_object_id(b"%d" % len(self.files_by_commit))
        self.files_by_commit[commit] = {
            path.name: path.read_bytes() for path in directory.iterdir()
        }
        self.commit_by_ref |= dict.fromkeys(refs, commit)
        return commit


class HubRequestHandler(http.server.BaseHTTPRequestHandler):
    """Serves /REPO/resolve/REVISION/FILE and the model-info and tree routes of /api/models."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        if self.server.queued_responses:
            return self.write_response(*self.server.queued_responses.pop(0))
        route = urllib.parse.urlsplit(self.path).path.removeprefix("/api/models")
        if not route.startswith(f"/{REPO_ID}"):
            return self.write_response(404, {"X-Error-Code": "RepoNotFound"})
        segments = [urllib.parse.unquote(segment) for segment in route.split("/")[3:]]
        action, revision, *name_segments = segments or ["revision", "main"]
        commit = self.server.commit_by_ref.get(revision, revision)
        if commit not in self.server.files_by_commit:
            return self.write_response(404, {"X-Error-Code": "RevisionNotFound"})

        files = self.server.files_by_commit[commit]
        name = "/".join(name_segments)
        if action == "revision":
            siblings = [{"rfilename": name} for name in files]
            return self.write_json({"id": REPO_ID, "sha": commit, "siblings": siblings})
        if action == "tree" and not name:
            return self.write_json(
                [
                    {
                        "type": "file",
                        "path": name,
                        "size": len(data),
                        "oid": compute_git_object_id(data),
                    }
                    for name, data in files.items()
                ]
            )
        if name not in files:
            return self.write_response(
                404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )
        headers = {"X-Repo-Commit": commit, "ETag": f'"{compute_git_object_id(files[name])}"'}
        if name.endswith(".safetensors"):
            headers["X-Linked-Etag"] = f'"{hashlib.sha256(files[name]).hexdigest()}"'
        return self.write_response(200, headers, files[name])

    do_HEAD = do_GET

    def write_json(self, value):
        self.write_response(200, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def write_response(self, status_code, headers, body=b""):
        self.send_response(status_code)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class HubTestCase(SystemTestCase):
    """Points child processes at a mock hub and an empty cache."""

    def setUp(self):
        super().setUp()
        self.hub = self.start_http_server(MockHub())
        self.hf_home = self.temp_directory / "hf_home"
        self.repo_directory = self.hf_home / "hub/models--owner--model"
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))
        }
        environment |= {"HF_ENDPOINT": self.hub.endpoint, "HF_HOME": str(self.hf_home)}
        self.enterContext(mock.patch.dict(os.environ, environment, clear=True, no_proxy="*"))

    def start_http_server(self, server):
        self.enterContext(server)
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        self.addCleanup(server.shutdown)
        return server

    def push_model(self, eos_token_id, *refs):
        """Pushes the tiny model with an EOS token that identifies the commit."""
        self.write_file("model/generation_config.json", json.dumps({"eos_token_id": eos_token_id}))
        return self.hub.push_commit(self.model_directory, *refs)

    def assert_serves_commit(self, expected_eos_token_id, *flags):
        stub = self.start_server("--model", REPO_ID, *flags).create_inference_stub()
        self.assertIn(expected_eos_token_id, stub.GetModelInfo().eos_token_ids)
