"""Log-probabilities of several checkpoints from one process. Usage: SCORE.py ENGINE CASES.json; see its `main`."""

import gc
import json
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    scorer, engine, cases = sys.argv[1:]
    score = runpy.run_path(scorer)["main"]
    for case in json.loads(Path(cases).read_text()):
        score(engine, *case)
        gc.collect()
        if engine == "vllm":
            from vllm.distributed import cleanup_dist_env_and_memory

            cleanup_dist_env_and_memory()
