"""Starts ``torch-bayes``. Outside the package, whose import takes seconds that Ctrl-C may cut."""

import importlib
import os
import signal


def main() -> int:
    # Not KeyboardInterrupt: compiled modules swallow it, or turn it into an ImportError.
    usual = signal.getsignal(signal.SIGINT)
    if usual is signal.default_int_handler:  # A background job ignores the signal.
        signal.signal(signal.SIGINT, lambda *_: os._exit(130))
    cli = importlib.import_module("torch_bayes.recipes.cli")
    try:
        signal.signal(signal.SIGINT, usual)
        return cli.main()
    except KeyboardInterrupt:
        return 130
