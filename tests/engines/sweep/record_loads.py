"""Run dry_load.py, and save each result as soon as it is known. Runs in vLLM's environment.

Usage: python record_loads.py TOOLS CASES.json, where TOOLS holds dry_load.py.
A case is a folder, a GPU, a TP size and the file for its result.
"""

import gc
import json
import os
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])

import dry_load
import vllm.config.model

load_in_child = dry_load.outcome


def load_and_record(case):
    folder, gpu, tp, record = case
    if Path(record).exists():  # from another run that shares the folder
        return
    gc.freeze()  # or each child spends most of its time in collecting what vLLM imported
    result = load_in_child([folder, gpu, tp])
    unfinished = Path(f"{record}.{os.getpid()}")
    unfinished.write_text(json.dumps(result))
    unfinished.replace(record)


# vLLM imports a model's processor to ask if it transcribes speech. None here does, and Pixtral's needs torchvision.
vllm.config.model.processor_has_attr = lambda *_, **__: False
dry_load.outcome = load_and_record
dry_load.main(sys.argv[2], os.devnull)
