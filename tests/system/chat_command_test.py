"""`caravan chat` on a pseudo-terminal, and with an in-process model."""

import contextlib
import os
import pty
import re
import subprocess

from tests.support.chat_template import write_chat_template
from tests.support.grpc_stub import TIMEOUT_SECONDS
from tests.support.system_test_case import BINARY, SystemTestCase, run_caravan, wait_until

CTRL_C = "\x03"
CTRL_D = "\x04"
UP_ARROW = "\x1b[A"
PROMPT = ">>> "
# The bias forces token 120, which is the byte "x".
REPLY_XX_FLAGS = ("--max-tokens", 2, "--logit-bias", "120=100")


class Terminal:
    """Runs a command with a new controlling terminal, so that Ctrl-C sends it SIGINT."""

    def __init__(self, *command):
        self.descriptor, child_descriptor = pty.openpty()
        os.set_blocking(self.descriptor, False)
        self.unread_output = b""
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            stdin=child_descriptor,
            stdout=child_descriptor,
            stderr=child_descriptor,
            env={**os.environ, "TERM": "xterm", "LC_ALL": "C"},
        )
        os.close(child_descriptor)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.descriptor)

    def send_keys(self, keys):
        os.write(self.descriptor, keys.encode())

    def read_until(self, expected_text):
        """Returns the output since the previous call, through `expected_text`."""

        def contains_expected_text():
            with contextlib.suppress(OSError):
                self.unread_output += os.read(self.descriptor, 1 << 16)
            return expected_text.encode() in self.unread_output

        wait_until(contains_expected_text)
        prefix, match, self.unread_output = self.unread_output.partition(expected_text.encode())
        return (prefix + match).decode()

    def send_line(self, keys):
        """Returns the output through the next prompt."""
        self.send_keys(keys + "\r")
        return self.read_until(PROMPT)


class ChatCommandTest(SystemTestCase):
    def setUp(self):
        super().setUp()
        write_chat_template(self.model_directory)
        self.engine_flags = self.build_serve_flags()

    def start_chat(self, *flags):
        terminal = self.enterContext(contextlib.closing(Terminal(BINARY, "chat", *flags)))
        terminal.read_until(PROMPT)
        return terminal

    def test_ctrl_c_cancels_a_reply_and_ctrl_d_exits(self):
        server = self.start_server()
        terminal = self.start_chat("--address", server.client_address, *REPLY_XX_FLAGS)
        server.wait_for_metric("caravan_open_bytes", 0)
        with server.suspend_engine_thread():
            terminal.send_keys("a\r")
            wait_until(lambda: server.get_metric("caravan_open_bytes") > 0)
            terminal.send_keys(CTRL_C)
            self.assertIn("Stopped", terminal.read_until(PROMPT))
        server.wait_for_metric("caravan_open_bytes", 0)

        terminal.send_keys("discarded")
        terminal.read_until("discarded")
        terminal.send_keys(CTRL_C)
        terminal.read_until(PROMPT)
        self.assertIn("xx", terminal.send_line("é"))
        terminal.send_line("/clear")
        terminal.send_keys(UP_ARROW * 2 + "\r")  # Recalling a line may redraw the prompt.
        terminal.read_until("xx")
        terminal.read_until(PROMPT)
        terminal.send_keys(CTRL_D)
        self.assertEqual(terminal.process.wait(TIMEOUT_SECONDS), 0)

        tokens = server.create_inference_stub().Tokenize(text="user: é\nassistant: ").token_ids
        server.wait_for_log("outcome=length.*outcome=length.*\n", TIMEOUT_SECONDS)
        counts = re.findall(r"outcome=length prompt_tokens=(\d+)", server.read_log())
        self.assertEqual(counts, [str(len(tokens))] * 2)

    def test_chat_continues_after_the_context_is_full(self):
        terminal = self.start_chat(*self.engine_flags, "--max-seq-len", 64, "--logit-bias=120=100")
        self.assertIn("the context is full at 64 tokens. Type /clear", terminal.send_line("a"))
        self.assertRegex(terminal.send_line("b"), "the context is full: .*64 tokens.*Type /clear")
        terminal.send_line("/clear")
        self.assertIn("xx", terminal.send_line("c"))

    def test_model_output_cannot_send_an_escape_character_to_the_terminal(self):
        server = self.start_server()
        flags = ("--address", server.client_address, "--max-tokens", 2, "--logit-bias", "27=100")
        self.assertIn(r"\x1b\x1b", self.start_chat(*flags).send_line("a"))
        with contextlib.closing(Terminal(BINARY, "generate", *flags, "a")) as terminal:
            self.assertIn(r"\x1b\x1b", terminal.read_until("request_id"))
        self.assertEqual(run_caravan("generate", *flags, "a").stdout, "\x1b\x1b\n")

    def test_piped_input_runs_on_a_model_in_process(self):
        result = run_caravan("chat", *self.engine_flags, *REPLY_XX_FLAGS, input="a\nb\n")
        self.assertEqual((result.returncode, result.stdout), (0, "xx\nxx\n"), result.stderr)

    def test_model_without_a_template_needs_the_flag(self):
        template_path = self.temp_directory / "template"
        (self.model_directory / "chat_template.jinja").rename(template_path)
        flags = (*self.engine_flags, *REPLY_XX_FLAGS)
        result = run_caravan("chat", *flags, input="a\n")
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr, "caravan: .*--chat-template")
        result = run_caravan("chat", *flags, "--chat-template", template_path, input="a\n")
        self.assertEqual(result.stdout, "xx\n")
