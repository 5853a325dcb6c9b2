"""What a newcomer reads in the terminal."""

import pytest
from command_line import COMMAND_LINES, make_checkpoints, run_line


@pytest.mark.parametrize("case", COMMAND_LINES, ids=lambda case: case.line)
def test_text_says_what_happened(case):
    make_checkpoints()
    result = run_line(case.line)
    assert result.exit_code == case.exit_code, result.stdout + result.stderr
    could_not_run = case.exit_code == 2
    assert case.words in (result.stderr if could_not_run else result.stdout)
