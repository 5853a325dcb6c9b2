import fcntl
import os
import subprocess
from pathlib import Path

import pytest
from support import SHARED


@pytest.fixture(autouse=True)
def away_from_user_settings(monkeypatch, tmp_path_factory):
    """No test may reach the Hub, or pick up a gptqkit.toml from the checkout."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def shared():
    """Real checkpoints and the engines' own bytes. GPTQKIT_SHARED names the folder."""
    if not (SHARED / "vectors").is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no conformance data in {SHARED}; set GPTQKIT_SHARED")
    return SHARED


@pytest.fixture(scope="session")
def lab(shared, tmp_path_factory):
    """Run a command among real engines: lab("vllm", "python", script). Returns its standard output."""
    environment = {key: value for key, value in os.environ.items() if key != "HF_HUB_OFFLINE"}
    tool = ["bash", str(shared / "tools" / "lab")]

    def run(*command, env=None, check=True, timeout=1200):
        # Each engine is built on first use, which two test workers must not do at once.
        with (tmp_path_factory.getbasetemp().parent / "lab.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run([*tool, command[0], "true"], env=environment, check=True, stdout=subprocess.DEVNULL)
        done = subprocess.run(
            [*tool, *map(str, command)],
            env=environment | (env or {}),
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0 or not check, done.stdout[-1000:] + done.stderr[-4000:]
        return done.stdout if check else done

    return run


@pytest.fixture(scope="session")
def real(lab):
    """The folder that holds smollm2-sym and smollm2-actorder."""
    return Path(lab("real").strip().splitlines()[-1])
