"""Adds the binary, its libraries and the generated stubs to the wheel. `./run` builds them."""

import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# pip isolates a build with these. They would break the pip that CMake runs, and a CMake from PyPI.
ISOLATION_VARIABLES = ("PYTHONPATH", "PYTHONNOUSERSITE", "PIP_BUILD_TRACKER")


def compute_platform_tag(native_directory: Path) -> str:
    """Returns the manylinux tag of the newest glibc symbol version that a bundled file needs."""
    paths = [*native_directory.glob("bin/*"), *native_directory.glob("lib/caravan/*")]
    output = subprocess.check_output(["readelf", "--version-info", *paths], text=True)
    minor_versions = [int(minor) for minor in re.findall(r"Name: GLIBC_2\.(\d+)", output)]
    if "GLIBC_ABI_DT_RELR" in output:
        minor_versions.append(36)
    return f"manylinux_2_{max(minor_versions)}_{platform.machine()}"


class NativeBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":  # It imports the package that CMake assembles in build/python.
            self._run_command("build")
            return
        native_directory = Path(self._run_command("package", "--directory"))
        files = {str(native_directory): "caravan/_native"}
        for path in Path(self.root, "build/python/caravan/v1").glob("*_pb2*"):
            files[str(path)] = f"caravan/v1/{path.name}"
        build_data["force_include"].update(files)
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{compute_platform_tag(native_directory)}"

    def _run_command(self, *arguments: str) -> str:
        environment = {k: v for k, v in os.environ.items() if k not in ISOLATION_VARIABLES}
        command = ["bash", os.path.join(self.root, "run"), *arguments]
        return subprocess.check_output(command, env=environment, text=True).strip()
