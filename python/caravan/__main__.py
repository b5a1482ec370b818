"""The `caravan` command. It replaces the Python process with the binary."""

import os
import signal
import sys

from caravan._binary import BINARY_PATH, build_environment


def main() -> None:
    # Python ignores these signals, and the binary would inherit that.
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(signal_number, signal.SIG_DFL)
    os.execve(BINARY_PATH, ["caravan", *sys.argv[1:]], build_environment())


if __name__ == "__main__":
    main()
