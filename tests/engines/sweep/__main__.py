"""Compare gptqkit's verdicts and outputs with vLLM's own loader. From tests/, run `python -m engines.sweep FOLDER`."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from engines.lab import run_in_lab
from engines.sweep.cases import cases_of, every_model
from engines.sweep.loader import Loader
from engines.sweep.results import describe, sweep


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m engines.sweep", description=__doc__)
    parser.add_argument("folder", type=Path, help="where checkpoints and vLLM's answers are kept between runs")
    parser.add_argument("--models", default="", metavar="REGEX", help="only the models whose name matches")
    parser.add_argument("--cases", default="", metavar="REGEX", help="only the cases whose printed name matches")
    parser.add_argument("--seed", type=int, default=0, help="chooses each architecture's schemes, labels and targets")
    parser.add_argument("--no-convert", action="store_true", help="compare the verdicts only")
    parser.add_argument("--no-vllm", action="store_true", help="use only the answers that are kept")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    folder = arguments.folder.resolve()
    cases = []
    for model in every_model():
        if re.search(arguments.models, model):
            cases += cases_of(model, folder / "checkpoints", arguments.seed)
    cases = [case for case in cases if re.search(arguments.cases, str(case))]
    loader = Loader(folder / "records", lab=None if arguments.no_vllm else run_in_lab)
    with tempfile.TemporaryDirectory() as scratch:
        results = sweep(cases, loader, outputs=None if arguments.no_convert else Path(scratch))
    print(describe(results))
    return 0 if results.ok else 1


if __name__ == "__main__":
    sys.exit(main())
