"""What the text report says of a comparison with the last release."""

from pathlib import Path

import damage as d
from command_line import run_line
from support import make_checkpoint


def test_report_names_each_change_and_what_was_left_out():
    d.write("LICENSE", b"Use it.")(make_checkpoint(Path("old")))
    make_checkpoint(Path("new"), act_order=True)
    text = run_line("validate new --baseline old --for vllm@0.35").stdout
    assert "The verdict of vllm 0.35 on sm80 at TP 1 was served and is now refused" in text
    assert "LICENSE is gone." in text
    assert "Since old: 3 changes, 2 of them for the worse." in text
    assert "Not compared: the weights' values." in text
