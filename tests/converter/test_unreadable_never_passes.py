"""No --select, --ignore or settings file makes an unreadable checkpoint pass, be served or be uploaded."""

import json

import damage as d
import pytest
from support import Q_PROJ, make_checkpoint

from gptqkit import cli
from gptqkit.validators.rules.catalogue import RULES

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 123456\n"
UNREADABLE = {
    "truncated file": d.rewrite(d.FILE, lambda data: data[:-100]),
    "missing shard": d.together(d.sharded, d.remove(d.SHARDS[1])),
    "LFS pointer": d.write(d.FILE, LFS_POINTER),
    "broken config": d.write("config.json", b'{"model_type": '),
    "module without scales": d.drop(f"{Q_PROJ}.scales"),
    "module cut short": d.replace(f"{Q_PROJ}.qweight", lambda words: words[:-1]),
    "group index out of range": d.assign(f"{Q_PROJ}.g_idx", 0, 1000),
    "no weights": d.remove(d.FILE),
}
IGNORE_ALL = "--ignore " + ",".join(RULES)
COMMANDS = [
    f"validate model {IGNORE_ALL}",
    f"validate model --for vllm {IGNORE_ALL}",
    "validate model --for vllm --select engine",
    "validate model --for vllm --settings ignore.toml",
    "validate model --for vllm --settings select.toml",
    f"inspect model {IGNORE_ALL}",
    f"verify model model {IGNORE_ALL}",
    f"convert model out --to gptq {IGNORE_ALL}",
    f"convert model out --for vllm {IGNORE_ALL}",
    f"probe model --length 8 {IGNORE_ALL}",
    f"upload model org/name --dry-run {IGNORE_ALL}",
    "upload model org/name --dry-run --for vllm --settings ignore.toml",
    "upload model org/name --dry-run --for vllm --settings select.toml",
]


def statuses_in(value):
    """Every engine verdict's status, wherever a JSON report has one."""
    if isinstance(value, dict):
        if "status" in value:
            yield value["status"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from statuses_in(item)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ignore.toml").write_text(f"ignore = {json.dumps(list(RULES))}")
    (tmp_path / "select.toml").write_text('select = ["engine"]')
    folder = make_checkpoint(tmp_path / "model")
    d.ready_to_publish(folder)
    return folder


def outcome(line, capsys):
    """The exit code, and whether any engine is said to serve it."""
    code = cli.run([*line.split(), "--format", "json"])
    return code, "served" in statuses_in(json.loads(capsys.readouterr().out))


def test_sound_checkpoint_passes_and_is_served(model, capsys):
    assert outcome("validate model --for vllm --select engine", capsys) == (0, True)


@pytest.mark.parametrize("kind", UNREADABLE)
def test_every_command_fails(model, capsys, kind):
    UNREADABLE[kind](model)
    outcomes = {line.replace(IGNORE_ALL, "--ignore ..."): outcome(line, capsys) for line in COMMANDS}
    assert {line: found for line, found in outcomes.items() if found != (1, False)} == {}
    assert not model.with_name("out").exists()
