"""`python -m gptqkit`."""

from gptqkit.cli import main

main()
