"""Tests that the binary reads huggingface_hub's cache and vice versa, against a mock hub."""

import os
import sys

from tests.support.mock_hub import REPO_ID, HubTestCase
from tests.support.system_test_case import check_output

LOAD_WITH_TRANSFORMERS = """
import transformers
transformers.AutoTokenizer.from_pretrained(repo_id)
print(transformers.AutoModelForCausalLM.from_pretrained(repo_id).generation_config.eos_token_id)
"""


def run_python(code):
    """huggingface_hub reads the environment on import, so each use needs a new process."""
    preamble = f"import huggingface_hub as hub; repo_id = {REPO_ID!r}\n"
    return check_output(sys.executable, "-c", preamble + code).strip()


class CacheSharingTests:
    def list_downloads(self):
        return [path for method, path in self.hub.requests if method == "GET" and "resolve" in path]

    def test_downloaded_snapshot_is_served_after_a_new_commit(self):
        commit = self.push_model(10, "main")
        run_python("hub.snapshot_download(repo_id)")
        self.push_model(11, "main")
        self.hub.requests.clear()
        self.assert_serves_commit(10)
        self.assertEqual(self.list_downloads(), [])
        self.assertEqual((self.repo_directory / "refs/main").read_text(), commit)

        run_python("hub.snapshot_download(repo_id)")
        self.assert_serves_commit(11)

    def test_downloaded_tag_without_symlinks_is_served_offline(self):
        self.push_model(10, "v1.0")
        os.environ["HF_HUB_DISABLE_SYMLINKS"] = "1"
        run_python("hub.snapshot_download(repo_id, revision='v1.0')")
        os.environ["HF_HUB_OFFLINE"] = "1"
        self.assert_serves_commit(10, "--revision", "v1.0")

    def test_filtered_snapshot_is_completed_from_its_own_commit(self):
        commit = self.push_model(10, "main")
        run_python("hub.snapshot_download(repo_id, ignore_patterns='generation_config.json')")
        self.push_model(11, "main")
        self.hub.requests.clear()
        self.assert_serves_commit(10)
        self.assertEqual(
            self.list_downloads(), [f"/{REPO_ID}/resolve/{commit}/generation_config.json"]
        )

    def test_cache_of_transformers_needs_no_download(self):
        self.push_model(10, "main")
        run_python(LOAD_WITH_TRANSFORMERS)
        self.hub.requests.clear()
        self.assert_serves_commit(10)
        self.assertEqual(self.list_downloads(), [])

    def test_cache_of_caravan_is_valid_for_huggingface_hub_and_transformers(self):
        pull_request_commit = self.push_model(11, "refs/pr/1")
        self.push_model(10, "main")
        self.assert_serves_commit(10)
        self.assert_serves_commit(11, "--revision", "refs/pr/1")
        self.hub.requests.clear()
        run_python(f"""
cache = hub.scan_cache_dir()
assert not cache.warnings, cache.warnings
assert [set(repo.refs) for repo in cache.repos] == [{{"main", "refs/pr/1"}}]
assert hub.try_to_load_from_cache(repo_id, "added_tokens.json") is hub._CACHED_NO_EXIST
assert hub.snapshot_download(repo_id, revision="refs/pr/1").endswith("{pull_request_commit}")
""")
        self.assertEqual(self.list_downloads(), [])
        os.environ["HF_HUB_OFFLINE"] = "1"
        self.assertEqual(run_python(LOAD_WITH_TRANSFORMERS), "10")


class CurrentHubCacheTest(CacheSharingTests, HubTestCase):
    def test_file_list_of_huggingface_hub_replaces_all_requests(self):
        self.push_model(10, "main")
        run_python("hub.snapshot_download(repo_id)")
        self.hub.requests.clear()
        self.assert_serves_commit(10)
        self.assertEqual(self.hub.requests, [])


class LegacyHubCacheTest(CacheSharingTests, HubTestCase):
    """Uses transformers 4 and its huggingface_hub, which caches no file list."""

    def setUp(self):
        super().setUp()
        os.environ["PYTHONPATH"] = os.environ["CARAVAN_TRANSFORMERS_4"]
