"""The script that the engine's Python runs. It imports this folder as a package, and nothing else of gptqkit."""

import importlib
import importlib.util
import sys
from pathlib import Path

_PACKAGE = "dry_load_worker"


def launch() -> None:
    folder = Path(__file__).resolve().parent
    # Python puts a script's folder on the path, where these files could hide the engine's own imports.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder]
    spec = importlib.util.spec_from_file_location(_PACKAGE, folder / "__init__.py")
    assert spec is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{_PACKAGE}.serve").serve()


if __name__ == "__main__":
    launch()
