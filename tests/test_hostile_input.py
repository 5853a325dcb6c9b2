"""Other people's files: limits, odd paths, and seeded fuzzing."""

import json
import os
import random
import shutil

import damage as d
import pytest
from support import MIXTRAL, ROOT, make_checkpoint, rules, run_process

import gptqkit
from gptqkit.formats import limits

ROUNDS = int(os.environ.get("GPTQKIT_FUZZ_ROUNDS", "60"))
ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 7, 2**31, 10**30, -(10**30), 0.5, 1e308, float("nan"), float("inf")),
    *("", "x", "4", "\x00", "\ud800", "../..", "(", "gptq", [], [[]], [None], [1, "a"], {}, {"": {}}, {"a": [1]}),
]


def too_many_tensors(folder):
    header = b"{" + b'"":{"data_offsets":0},' * (limits.TENSORS + 1) + b"}"
    d.write(d.FILE, len(header).to_bytes(8, "little") + header)(folder)


def huge_header(folder):
    with (folder / d.FILE).open("wb") as file:
        file.write((limits.HEADER_BYTES + 1).to_bytes(8, "little") + b"{")
        file.truncate(2 * limits.HEADER_BYTES)


@pytest.mark.parametrize(
    "edit",
    [
        huge_header,
        too_many_tensors,
        d.write("config.json", b"[" * 100_000),
        d.config(nested=json.loads("[" * 70 + "]" * 70)),
        d.config(num_hidden_layers=limits.LAYERS + 1),
        d.config(**MIXTRAL | {"num_local_experts": 10**8}),
        d.label(dynamic={r"(.|.|.|\w)*\d\d\d": {"bits": 4}}),
        d.label(dynamic={"((a{9999}){9999}){9999}": {"bits": 4}}),
    ],
)
def test_limit(tmp_path, edit):
    folder = make_checkpoint(tmp_path / "model")
    edit(folder)
    assert rules(gptqkit.validate(folder, engine="vllm"), "error") >= {"limit-exceeded"}


@pytest.mark.parametrize("absolute", [False, True])
def test_index_cannot_reach_outside(tmp_path, absolute):
    other = make_checkpoint(tmp_path / "other")
    folder = make_checkpoint(tmp_path / "model")
    place = str(other / d.FILE) if absolute else f"../other/{d.FILE}"
    d.together(d.write(d.INDEX, {"weight_map": dict.fromkeys(d.load(other), place)}), d.remove(d.FILE))(folder)
    report = gptqkit.validate(folder)
    assert (rules(report), report.checkpoints[0].tensors) == ({"shard-missing"}, 0)


def read_only_install(site):
    """Copy the package into `site`, such that Python and Numba can cache nothing beside it."""
    package = site / "gptqkit"
    for name in ("converter", "formats", "validators"):
        shutil.copytree(ROOT / name, package / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("__init__.py", "__main__.py", "cli.py"):
        shutil.copy(ROOT / name, package)
    # A file where each cache folder would go stops even root from making it.
    for folder in [path for path in package.rglob("*") if path.is_dir()]:
        (folder / "__pycache__").touch()


def test_odd_paths_a_read_only_source_and_a_read_only_install(tmp_path):
    source = make_checkpoint(tmp_path / "mon modèle 模型")
    for path in (*source.iterdir(), source):
        path.chmod(0o555)
    read_only_install(tmp_path / "site")
    home = tmp_path / "home"
    home.touch()
    env = {"PYTHONPATH": str(tmp_path / "site"), "HOME": str(home), "XDG_CACHE_HOME": str(home), "LC_ALL": "C"}
    done = run_process("convert", source, tmp_path / "sortie 出力", "--to", "exllama", env=env)
    source.chmod(0o755)
    assert done.returncode == 0, done.stderr
    assert "Proved equal" in done.stdout


def mutated(value, chance):
    """One value somewhere in this JSON replaced or removed."""
    if not isinstance(value, dict | list) or not value or chance.random() < 0.08:
        return chance.choice(ODD_VALUES)
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if "quantization_config" in value and chance.random() < 0.5:
        key = "quantization_config"
    if chance.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(value[key], chance)
    return value


def mutate_file(path, chance):
    """Change a few bytes of a file's text, or one value of its JSON. A safetensors file's text is its header."""
    data = path.read_bytes()
    has_header = path.suffix == ".safetensors"
    start = 0
    end = len(data)
    if has_header:
        start = 8
        end = start + int.from_bytes(data[:start], "little")

    if chance.random() < 0.2 or path.suffix == ".yaml":
        position = chance.randrange(end)
        inserted = chance.randbytes(chance.randrange(3))
        removed = chance.randrange(3)
        path.write_bytes(data[:position] + inserted + data[position + removed :])
        return
    text = json.dumps(mutated(json.loads(data[start:end]), chance)).encode()
    if has_header:
        text = len(text).to_bytes(8, "little") + text
    path.write_bytes(text + data[end:])


def reports_on(folder, source, out):
    """What each command makes of a folder that was converted from `source`."""
    options = {"ignore": ["receipt-mismatch"]}
    return {
        "validate": gptqkit.validate(folder, engine=["vllm", "lmdeploy@0.7.3", "transformers"], **options),
        "inspect": gptqkit.inspect(folder, **options),
        "verify": gptqkit.verify(source, folder, **options),
        "convert --for": gptqkit.convert(folder, out, engine="vllm", tp=2, dry_run=True, **options),
        "convert --to": gptqkit.convert(folder, out, to="turbomind", dry_run=True, **options),
    }


@pytest.mark.parametrize("layout", ["gptq", "marlin", "awq", "compressed-tensors", "turbomind"])
def test_fuzzed_files_give_findings_and_never_an_exception(tmp_path, layout):
    source = make_checkpoint(tmp_path / "source", MIXTRAL, sym=False)
    folder = tmp_path / "model"
    d.tokenizer(127, {"<pad>": 5})(source)
    assert gptqkit.convert(source, folder, to=layout, max_shard_size="600KB").ok
    if layout == "gptq":
        d.together(d.remove("quantize_config.json"), d.label(dynamic={"-:.*none": {}, ".*": {"bits": 4}}))(folder)
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".json", ".safetensors", ".yaml"))
    # The most code reads config.json, so it is chosen most often.
    files += [folder / "config.json"] * 4

    unequal = 0
    for seed in range(ROUNDS):
        chance = random.Random(f"{layout} {seed}")
        path = chance.choice(files)
        original = path.read_bytes()
        mutate_file(path, chance)
        reports = reports_on(folder, source, tmp_path / "out")
        for command, report in reports.items():
            assert report.ok or rules(report, "error"), (seed, command)
            json.dumps(report.to_json(), allow_nan=False)
        if not reports["verify"].ok:
            unequal += 1
        path.write_bytes(original)
    assert 0 < unequal < ROUNDS
