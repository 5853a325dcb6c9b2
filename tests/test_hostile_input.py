"""Other people's files: limits, configs as people save them, odd paths, and seeded fuzzing."""

import json
import os
import random
import shutil

import damage as d
import pytest
from support import MIXTRAL, ROOT, copy_of, make_checkpoint, read_json, rules, run_process

import gptqkit
from gptqkit.formats import limits

ROUNDS = int(os.environ.get("GPTQKIT_FUZZ_ROUNDS", "60"))
ODD_VALUES = [
    *(None, True, False, 0, -1, 1, 3, 7, 2**31, 10**30, -(10**30), 0.5, 1e308, float("nan"), float("inf")),
    *("", "x", "4", "\x00", "\ud800", "../..", "(", "gptq", [], [[]], [None], [1, "a"], {}, {"": {}}, {"a": [1]}),
]


def header(content, padding=b""):
    text = content if isinstance(content, bytes) else json.dumps(content).encode()
    return d.write(d.FILE, len(text).to_bytes(8, "little") + text + padding)


def huge_header(folder):
    with (folder / d.FILE).open("wb") as file:
        file.write((limits.HEADER_BYTES + 1).to_bytes(8, "little") + b"{")
        file.truncate(2 * limits.HEADER_BYTES)


@pytest.mark.parametrize(
    "edit",
    [
        huge_header,
        lambda folder: header(b"{" + b'"":{"data_offsets":0},' * (limits.TENSORS + 1) + b"}")(folder),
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
    other, folder = make_checkpoint(tmp_path / "other"), make_checkpoint(tmp_path / "model")
    place = str(other / d.FILE) if absolute else f"../other/{d.FILE}"
    d.together(d.write(d.INDEX, {"weight_map": dict.fromkeys(d.load(other), place)}), d.remove(d.FILE))(folder)
    report = gptqkit.validate(folder)
    assert (rules(report), report.checkpoints[0].tensors) == ({"shard-missing"}, 0)


def relabelled(change):
    def edit(folder):
        with d.edit_json(folder / "config.json") as config:
            config["quantization_config"] = change(config["quantization_config"])

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        d.rewrite("config.json", lambda data: b"\xef\xbb\xbf" + data),
        d.rewrite("config.json", lambda data: data.replace(b", ", b",\r\n")),
        d.rewrite("config.json", lambda data: data.decode().encode("utf-16")),
        d.label(bits="4", group_size=128.0, sym="True", desc_act="false"),
        d.label(sym=1, desc_act=0, dynamic=None, quant_method="GPTQ", checkpoint_format=" GPTQ"),
        relabelled(lambda label: {key.upper(): value for key, value in label.items()}),
        relabelled(lambda label: {"wbits": 4, "groupsize": 128, "act_order": False, "method": "gptq"}),
        d.config(hidden_size="256", num_hidden_layers=2.0, tie_word_embeddings="False"),
    ],
)
def test_config_as_people_save_it(tmp_path, edit):
    clean = make_checkpoint(tmp_path / "clean")
    edit(copy_of(clean, tmp_path / "model"))
    assert gptqkit.validate(tmp_path / "model").findings == ()
    for layout in ("gptq", "turbomind"):
        assert gptqkit.convert(tmp_path / "model", tmp_path / layout, to=layout).ok
        assert gptqkit.verify(clean, tmp_path / layout).ok


def test_odd_paths_a_read_only_source_and_a_read_only_install(tmp_path):
    source, site = make_checkpoint(tmp_path / "mon modèle 模型"), tmp_path / "site" / "gptqkit"
    for name in ("converter", "formats", "validators"):
        shutil.copytree(ROOT / name, site / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("__init__.py", "__main__.py", "cli.py"):
        shutil.copy(ROOT / name, site)
    # A file where each cache folder would go stops even root from making it.
    for folder in [path for path in site.rglob("*") if path.is_dir()]:
        (folder / "__pycache__").touch()
    (tmp_path / "home").touch()
    for path in (*source.iterdir(), source):
        path.chmod(0o555)
    env = {"PYTHONPATH": str(site.parent), "HOME": str(tmp_path / "home"), "XDG_CACHE_HOME": str(tmp_path / "home")}
    done = run_process("convert", source, tmp_path / "sortie 出力", "--to", "exllama", env=env | {"LC_ALL": "C"})
    source.chmod(0o755)
    assert (done.returncode, "Proved equal" in done.stdout) == (0, True), done.stderr


def mutated(value, chance):
    """One value somewhere in this JSON replaced, removed or added."""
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
    data = path.read_bytes()
    start, end = (8, 8 + int.from_bytes(data[:8], "little")) if path.suffix == ".safetensors" else (0, len(data))
    if chance.random() < 0.2 or path.suffix == ".yaml":
        at = chance.randrange(end)
        path.write_bytes(data[:at] + chance.randbytes(chance.randrange(3)) + data[at + chance.randrange(3) :])
    else:
        text = json.dumps(mutated(json.loads(data[start:end]), chance)).encode()
        path.write_bytes(len(text).to_bytes(8, "little")[:start] + text + data[end:])


@pytest.mark.parametrize("layout", ["gptq", "marlin", "awq", "compressed-tensors", "turbomind"])
def test_fuzzed_files_give_findings_and_never_an_exception(tmp_path, layout):
    source, folder = make_checkpoint(tmp_path / "source", MIXTRAL, sym=False), tmp_path / "model"
    d.tokenizer(127, {"<pad>": 5})(source)
    assert gptqkit.convert(source, folder, to=layout, max_shard_size="600KB").ok
    if layout == "gptq":
        d.together(d.remove("quantize_config.json"), d.label(dynamic={"-:.*none": {}, ".*": {"bits": 4}}))(folder)
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".json", ".safetensors", ".yaml"))
    failed = 0
    for seed in range(ROUNDS):
        chance = random.Random(f"{layout} {seed}")
        path = chance.choice([*files, *[folder / "config.json"] * 4])
        original = path.read_bytes()
        mutate_file(path, chance)
        options = {"ignore": ["receipt-mismatch"]}
        reports = [
            gptqkit.validate(folder, engine=["vllm", "lmdeploy@0.7.3", "transformers"], **options),
            gptqkit.inspect(folder, **options),
            gptqkit.verify(source, folder, **options),
            gptqkit.convert(folder, tmp_path / "out", engine="vllm", tp=2, dry_run=True, **options),
            gptqkit.convert(folder, tmp_path / "out", to="turbomind", dry_run=True, **options),
        ]
        for report in reports:
            assert report.ok or rules(report, "error"), seed
            json.dumps(report.to_json(), allow_nan=False)
        failed += not reports[2].ok
        path.write_bytes(original)
    assert 0 < failed < ROUNDS


def test_newer_formats_ask_for_an_upgrade(tmp_path):
    assert gptqkit.convert(make_checkpoint(tmp_path / "source"), tmp_path / "out", to="exllama").ok
    d.write("gptqkit.json", read_json(tmp_path / "out" / "gptqkit.json") | {"format_version": 2})(tmp_path / "out")
    assert [finding.fix for finding in gptqkit.validate(tmp_path / "out").findings] == ["Upgrade gptqkit."]
    d.label(format_version=2)(tmp_path / "out")
    assert [finding.fix for finding in gptqkit.validate(tmp_path / "out").findings] == ["Upgrade gptqkit."]
