"""Builds the wheel, installs it in a new virtual environment, and runs the example from it."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from deploy.fleet.fleet import REPOSITORY_ROOT

# The first run downloads the example's model.
TIMEOUT_SECONDS = 900

GLIBC_LIBRARY_PATTERN = r"lib(c|m|dl|rt|pthread|resolv|util)\.so"


def check_output(*command, **options):
    return subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS, **options).strip()


class WheelTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.wheel = Path(check_output(REPOSITORY_ROOT / "run", "package", "--wheel"))
        cls.venv = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.python = cls.venv / "bin/python"
        check_output(sys.executable, "-m", "venv", "--without-pip", cls.venv)
        pip = (sys.executable, "-m", "pip", "--python", cls.python, "--quiet")
        check_output(*pip, "install", "--no-compile", "--root-user-action=ignore", cls.wheel)
        [cls.site_packages] = cls.venv.glob("lib/python*.??/site-packages")
        cls.native_directory = cls.site_packages / "caravan/_native"

    def test_example_prints_its_outputs_and_events(self):
        output = check_output(self.python, "-I", REPOSITORY_ROOT / "examples/llm.py")
        self.assertEqual(len(re.findall(r"^A paged KV cache .* needs +\S", output, re.M)), 2)
        created, stored, *_ = ast.literal_eval(output.splitlines()[-1])
        self.assertEqual((created["event_id"], created["data"]["type"]), (0, "created"))
        self.assertEqual(stored["data"]["type"], "stored")

    def test_command_is_the_binary_of_the_wheels_version(self):
        version = check_output(self.venv / "bin/caravan", "--version")
        self.assertRegex(self.wheel.name, rf"^caravan_server-{version}-py3-none-manylinux_2_\d+_")

    def test_binary_needs_only_glibc_from_the_system(self):
        libraries = check_output("ldd", self.native_directory / "bin/caravan")
        for name, path in re.findall(r"(\S+) => (\S+)", libraries):
            if not re.match(GLIBC_LIBRARY_PATTERN, name):
                self.assertTrue(Path(path).is_relative_to(self.native_directory), path)
        licenses = {path.name for path in (self.native_directory / "share/licenses").iterdir()}
        self.assertLessEqual({"libcli11-dev", "libssl3", "libstdc++6", "xgrammar"}, licenses)

    def test_binary_searches_the_library_directories_of_nvidias_wheels(self):
        directories = [self.site_packages / "nvidia" / name / "lib" for name in ("cu13", "nccl")]
        for directory in directories:
            directory.mkdir(parents=True)
        self.addCleanup(shutil.rmtree, self.site_packages / "nvidia")
        environment = {**os.environ, "LD_DEBUG": "libs"}
        command = (self.venv / "bin/caravan", "--version")
        output = check_output(*command, env=environment, stderr=subprocess.STDOUT)
        for directory in directories:
            self.assertIn(f"trying file={directory}/libc.so.6", output)
