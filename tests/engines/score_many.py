"""Log-probabilities of several checkpoints from one process.

Usage: python score_many.py SCORE.py ENGINE CASES.json. A case is a folder, the file for its scores and a TP size.
"""

import gc
import json
import runpy
import sys
from pathlib import Path


def main(scorer, engine, cases_file):
    score = runpy.run_path(scorer)["main"]
    for case in json.loads(Path(cases_file).read_text()):
        score(engine, *case)
        gc.collect()
        if engine == "vllm":
            from vllm.distributed import cleanup_dist_env_and_memory

            cleanup_dist_env_and_memory()


if __name__ == "__main__":
    main(*sys.argv[1:])
