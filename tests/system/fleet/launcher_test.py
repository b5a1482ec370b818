"""deploy/fleet/launcher.py, which the fleet, the tests and the benchmarks all use."""

import os
import shutil
import signal
import sys

from deploy.fleet import launcher
from tests.support.system_test_case import BINARY, TIMEOUT_SECONDS, SystemTestCase, check_output


class LauncherTest(SystemTestCase):
    def create_server(self, *flags, **options):
        log_path = self.temp_directory / "server.log"
        return launcher.Server(BINARY, self.build_serve_flags(*flags), log_path, **options)

    def test_module_imports_without_the_repository_or_site_packages(self):
        shutil.copy(launcher.__file__, self.temp_directory)
        check_output(sys.executable, "-E", "-S", "-c", "import launcher", cwd=self.temp_directory)

    def test_startup_failure_reports_the_exit_status_and_the_log(self):
        server = self.create_server(*self.missing_model_flags)
        with self.assertRaisesRegex(launcher.ProcessError, r"(?s)status 1\..*missing"), server:
            pass

    def test_restart_reads_only_the_new_log(self):
        server = self.create_server()
        for _ in range(2):
            with server:
                self.assertEqual(server.read_log().count("Listening on"), 1)
                check_output(BINARY, "stats", "--once", "--address", server.control_address)
            self.assertEqual(server.popen.returncode, 0)
            self.assertIsNone(server.get_failure())

    def test_environment_and_command_prefix_are_applied(self):
        prefix = ["sh", "-c", 'echo "value=$LAUNCHER_TEST"; exec "$@"', "sh"]
        environment = os.environ | {"LAUNCHER_TEST": "1"}
        with self.create_server(environment=environment, command_prefix=prefix) as server:
            self.assertIn("value=1", server.read_log())

    def test_stop_kills_a_process_that_ignores_sigterm(self):
        process = self.start_process("sh", "-c", "trap '' TERM; echo ready; exec sleep 1000")
        process.wait_for_log("ready", TIMEOUT_SECONDS)
        self.assertEqual(process.stop(grace_seconds=0.01), -signal.SIGKILL)

    def test_wait_until_times_out(self):
        with self.assertRaisesRegex(launcher.ProcessError, "after 0.01 s waiting for the event"):
            launcher.wait_until(lambda: False, "the event", timeout_seconds=0.01)

    def test_explicit_flag_replaces_its_default_in_either_syntax(self):
        flags = launcher.add_default_flags(["--a", 1, "--b=2"], {"--a": 0, "--b": 0, "--c": 0})
        self.assertEqual(flags, ["--c=0", "--a", "1", "--b=2"])
