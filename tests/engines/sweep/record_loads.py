"""Run dry_load.py, and save each result as soon as it is known. Runs in vLLM's environment.

Usage: python record_loads.py TOOLS CASES.json, where TOOLS holds dry_load.py.
A case is a folder, a GPU, a TP size and the file for its result.
"""

import gc
import json
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

sys.path.insert(0, sys.argv[1])

import dry_load

load_in_child = dry_load.outcome


def load_and_record(case):
    folder, gpu, tp, record = case
    if Path(record).exists():  # from another run that shares the folder
        return
    gc.freeze()  # or each child spends most of its time in collecting what vLLM imported
    result = load_in_child([folder, gpu, tp])
    if "Torchvision" in result.get("error", ""):  # the lab lacks it, so Pixtral's tower goes unjudged
        with mock.patch.object(dry_load, "EngineArgs", partial(dry_load.EngineArgs, language_model_only=True)):
            result = load_in_child([folder, gpu, tp])
    unfinished = Path(f"{record}.{os.getpid()}")
    unfinished.write_text(json.dumps(result))
    unfinished.replace(record)


dry_load.outcome = load_and_record
dry_load.main(sys.argv[2], os.devnull)
