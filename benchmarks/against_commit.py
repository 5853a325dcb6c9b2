"""Time today's code and an earlier commit's in turns, on the same checkpoints."""

import subprocess
import sys
import tempfile
from pathlib import Path

from checkpoints import MANY_TENSORS, SMALL_EXPERTS, make, make_sharded
from measure import GPTQKIT, ROOT, Run, clear, compile_bytecode, output_of, peak_megabytes, run


def compare(commit: str, scratch: Path, repeats: int) -> None:
    """Print a table of each command's best times at `commit` and today."""
    output = scratch / "output"
    with tempfile.TemporaryDirectory() as temporary:
        # `python -m` looks in the working folder first, so the folder chooses the code.
        earlier = Path(temporary, "earlier")
        today = Path(temporary, "today")
        extract(commit, earlier / "gptqkit")
        today.mkdir()
        check_imports(earlier, earlier / "gptqkit")
        check_imports(today, ROOT)
        compile_bytecode(earlier / "gptqkit")

        print(f"Seconds, best of {repeats}. A ratio above 1 means that today's code is slower.\n")
        print(f"| Command | Wall, {commit} | Wall, today | Ratio | CPU, {commit} | CPU, today | Ratio | Peak MB |")
        print("|---|---|---|---|---|---|---|---|")
        for title, arguments in commands(scratch, output).items():
            runs = take_turns([*GPTQKIT, *arguments, "--quiet"], [earlier, today], output, repeats)
            print_row(title, runs[earlier], runs[today])
    clear(output)


def extract(commit: str, package: Path) -> None:
    """Write the commit's files into the new folder `package`."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        raise SystemExit(f"{commit} is not in this clone's history. tests/released/commits.txt lists the releases.")
    package.mkdir(parents=True)
    subprocess.run(["tar", "-x"], cwd=package, input=archive.stdout, check=True)


def check_imports(folder: Path, package: Path) -> None:
    """Stop unless Python finds `package` from `folder`. The same code on both sides would always tie."""
    found = output_of([sys.executable, "-c", "import gptqkit; print(gptqkit.__file__)"], folder)
    if Path(found).resolve().parent != package.resolve():
        raise SystemExit(f"Python imports {found}, and not the gptqkit in {package}. Use .venv/bin/python.")


def commands(scratch: Path, output: Path) -> dict[str, list[object]]:
    """The arguments of each command to time, by title."""
    llama = make(scratch / "llama")
    act_order = make(scratch / "act-order", act_order=True)
    small_experts = make(scratch / "small-experts", SMALL_EXPERTS)
    many = make_sharded(scratch / "many-tensors-sharded", MANY_TENSORS)
    return {
        "--to marlin": ["convert", llama, output, "--to", "marlin"],
        "--to exllama": ["convert", llama, output, "--to", "exllama"],
        "--to rocm": ["convert", llama, output, "--to", "rocm"],
        "--to turbomind": ["convert", llama, output, "--to", "turbomind"],
        "--to marlin, act-order": ["convert", act_order, output, "--to", "marlin"],
        "--to marlin, small experts": ["convert", small_experts, output, "--to", "marlin"],
        "validate": ["validate", llama],
        "validate --headers-only": ["validate", llama, "--headers-only"],
        "validate --headers-only, small experts": ["validate", small_experts, "--headers-only"],
        "validate --headers-only, 282,000 tensors": ["validate", many, "--headers-only"],
        "--to marlin, 282,000 tensors": ["convert", many, output, "--to", "marlin"],
    }


def take_turns(command: list[object], folders: list[Path], output: Path, repeats: int) -> dict[Path, list[Run]]:
    """Run the command from each folder in turns, so that a slow spell of the machine hits all of them."""
    for folder in folders:  # fills the caches of the disk, of Python and of Numba
        clear(output)
        run(command, folder)

    runs: dict[Path, list[Run]] = {folder: [] for folder in folders}
    order = list(folders)
    for _ in range(repeats):
        for folder in order:
            clear(output)
            runs[folder].append(run(command, folder))
        order.reverse()  # so that none always goes first
    return runs


def print_row(title: str, earlier: list[Run], today: list[Run]) -> None:
    wall = best_and_ratio([each.seconds for each in earlier], [each.seconds for each in today])
    cpu = best_and_ratio([each.cpu_seconds for each in earlier], [each.cpu_seconds for each in today])
    peaks = f"{peak_megabytes(earlier):.0f} to {peak_megabytes(today):.0f}"
    print(f"| {title} | {wall} | {cpu} | {peaks} |", flush=True)


def best_and_ratio(earlier: list[float], today: list[float]) -> str:
    """Three cells of a row. The best time is the one that other work on the machine disturbed least."""
    return f"{min(earlier):.2f} | {min(today):.2f} | {min(today) / min(earlier):.2f}"
