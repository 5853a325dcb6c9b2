import os
import subprocess
from pathlib import Path

import pytest
from plugin_support import Worker
from support import ROOT

TRITON = "triton==3.7.1"
_QUIET = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "OMP_NUM_THREADS": "1"}
_IN_PROCESS = _QUIET | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_COLOR": "0", "PYTHONUNBUFFERED": "1"}


@pytest.fixture(scope="session")
def vllm_python(request, tmp_path_factory):
    """The command for a Python that has vLLM and this checkout. GPTQKIT_VLLM_PYTHON names one of your own."""
    if own := os.environ.get("GPTQKIT_VLLM_PYTHON"):
        python = [own]
    else:
        request.getfixturevalue("lab")("vllm", "true")
        python = ["bash", str(request.getfixturevalue("shared") / "tools" / "lab"), "vllm", "python"]
    where = [*python, "-c", "import gptqkit; print(gptqkit.__file__)"]
    found = subprocess.run(where, capture_output=True, text=True, cwd=tmp_path_factory.getbasetemp()).stdout.strip()
    if not found or Path(found).resolve().parent != ROOT:
        if own:
            pytest.fail(f"Install this checkout beside vLLM: {own} -m pip install --editable {ROOT}")
        subprocess.run([*python, "-m", "pip", "install", "--quiet", "--no-deps", "--editable", ROOT], check=True)
    return python


@pytest.fixture(scope="session")
def engine(vllm_python, tmp_path_factory):
    """Calls the functions of `plugin_engine`."""
    worker = Worker(vllm_python, ["plugin_engine"], tmp_path_factory.mktemp("engine") / "log", _IN_PROCESS)
    yield worker
    worker.close()


@pytest.fixture(scope="session")
def gpus(engine):
    """How many there are. 0 on a CPU."""
    return engine("devices")[1]


@pytest.fixture(scope="session")
def stubbed(vllm_python, lab, tmp_path_factory):
    """Calls the functions of `plugin_stubs`. Triton stays out of vLLM's environment, which other tests use."""
    folder = Path(lab("vllm", "python", "-c", "import sys; print(sys.prefix)").strip()) / TRITON
    if not folder.exists():
        lab("vllm", "pip", "install", "--quiet", "--no-deps", "--upgrade", "--target", f"{folder}.part", TRITON)
        Path(f"{folder}.part").rename(folder)
    # With no device visible, vLLM keeps Triton although it finds no driver.
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    triton = {"PYTHONPATH": path, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    worker = Worker(vllm_python, ["plugin_stubs"], tmp_path_factory.mktemp("stubbed") / "log", _IN_PROCESS | triton)
    yield worker
    worker.close()
