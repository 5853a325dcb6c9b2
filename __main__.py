"""The `gptqkit` command, and `python -m gptqkit`."""

import sys

from gptqkit.converter.tuning import tune_for_streaming

_STREAMING_COMMANDS = ("convert", "verify", "validate", "inspect")


def main() -> None:
    """Tune the process for its command, and run that."""
    if sys.argv[1:] and sys.argv[1] in _STREAMING_COMMANDS:
        tune_for_streaming()
    from gptqkit import cli  # only now, since NumPy reads its settings as it is imported

    cli.main()


if __name__ == "__main__":
    main()
