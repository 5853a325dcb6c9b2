"""Add releases to an engine's table, or read all its releases again. No code of the engine is run.

    python scripts/generate_engine_tables.py vllm 0.36.0

Review the diff: it shows just what the release changed. Then read the release for the facts that no table holds.
"""

import argparse
import importlib
from pathlib import Path

from engine_tables.history import read_table, write_table
from engine_tables.python_source import PythonSource
from engine_tables.releases import unpacked

from gptqkit.validators.engines.tables import table_path

ENGINES = ("vllm", "sglang", "lmdeploy", "exllamav2", "transformers")
DEFAULT_SOURCES = Path.home() / ".cache" / "gptqkit-engine-sources"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("releases", nargs="*", help="Default: those that the table has.")
    parser.add_argument("--sources", type=Path, default=DEFAULT_SOURCES, help="Holds ENGINE/RELEASE, unpacked.")
    arguments = parser.parse_args()

    reader = importlib.import_module(f"engine_tables.{arguments.engine}_table")
    path = table_path(arguments.engine)
    facts = read_table(path) if path.exists() else {}
    for release in arguments.releases or list(facts):
        source = PythonSource(unpacked(arguments.engine, release, arguments.sources))
        facts[release] = reader.read_release(source)
        counts = ", ".join(f"{len(keys)} {topic}" for topic, keys in facts[release].items())
        print(f"{arguments.engine} {release}: {counts}", flush=True)
    write_table(path, facts)


if __name__ == "__main__":
    main()
