"""The recipe for a new layout is true: one file and one line, and every command knows it."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from extension import extended_package, run_commands
from support import DOWN, load, make_checkpoint

from gptqkit.validators.engines.registry import ENGINES

TOY = Path(__file__).with_name("toy_layout.py")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Every command's outcome, by name, on a copy of the package that has the toy layout."""
    root = tmp_path_factory.mktemp("toy")
    package = extended_package(
        root, "formats/layouts/toy.py", TOY.read_text(), "formats/layouts/registry.py", '"rocm",', '"toy",'
    )
    source = make_checkpoint(root / "source", act_order=True)
    asymmetric = make_checkpoint(root / "asymmetric", sym=False)
    packed = root / "toy"
    back = root / "back"
    commands = {
        "convert": ["convert", source, packed, "--to", "toy"],
        "convert back": ["convert", packed, back, "--to", "gptq"],
        "convert for an engine": ["convert", packed, root / "served", "--for", "vllm@0.29"],
        "convert asymmetric": ["convert", asymmetric, root / "refused", "--to", "toy"],
        "verify": ["verify", source, packed],
        "verify another": ["verify", asymmetric, packed],
        "validate": ["validate", packed],
        "inspect": ["inspect", packed],
        "inspect source": ["inspect", source],
        "probe": ["probe", packed, "--length", "8"],
        "probe source": ["probe", source, "--length", "8"],
        "upload": ["upload", packed, "someone/toy", "--dry-run"],
        "upload source": ["upload", source, "someone/source", "--dry-run"],
        "explain": ["explain"],
        "demo": ["demo"],
    }
    for engine in ENGINES:
        commands[f"validate for {engine}"] = ["validate", packed, "--for", engine]
    outcomes = run_commands(package, [[*command, "--format", "json"] for command in commands.values()])
    return SimpleNamespace(source=source, packed=packed, back=back, ran=dict(zip(commands, outcomes, strict=True)))


def errors(outcome):
    return {finding["rule"] for finding in outcome.output["findings"] if finding["severity"] == "error"}


@pytest.mark.parametrize(
    "command",
    [
        "convert",
        "convert back",
        "convert for an engine",
        "verify",
        "validate",
        "inspect",
        "inspect source",
        "explain",
        "demo",
    ],
)
def test_command_passes(toy, command):
    outcome = toy.ran[command]
    assert outcome.exit_code == 0, outcome.output["findings"]


def test_output_is_in_the_toys_own_tensors(toy):
    source = load(toy.source)
    packed = load(toy.packed)
    np.testing.assert_array_equal(packed[f"{DOWN}.toy_scales"], source[f"{DOWN}.scales"].T)
    np.testing.assert_array_equal(packed[f"{DOWN}.toy_perm"], np.argsort(source[f"{DOWN}.g_idx"], kind="stable"))
    assert toy.ran["inspect"].output["layout"] == "toy"


def test_the_way_back_restores_every_byte(toy):
    back = {name: values.tobytes() for name, values in load(toy.back).items()}
    assert back == {name: values.tobytes() for name, values in load(toy.source).items()}


def test_verify_tells_equal_from_different(toy):
    assert toy.ran["verify"].output["proof"]["verdict"] == "equal"
    assert toy.ran["verify another"].exit_code == 1


def test_what_the_codec_declines_is_refused(toy):
    assert errors(toy.ran["convert asymmetric"]) == {"layout-unsupported"}


@pytest.mark.parametrize("command", ["probe", "upload"])
def test_command_judges_it_as_it_does_the_source(toy, command):
    outcome = toy.ran[command]
    of_source = toy.ran[f"{command} source"]
    assert outcome.exit_code in (0, 1), outcome.output["findings"]
    assert outcome.exit_code == of_source.exit_code
    assert errors(outcome) == errors(of_source)


@pytest.mark.parametrize("engine", ENGINES)
def test_only_the_plugin_is_said_to_serve_it(toy, engine):
    """The plugin unpacks any registered codec, and repacks it for a kernel of vLLM's."""
    outcome = toy.ran[f"validate for {engine}"]
    assert outcome.exit_code == (0 if engine == "vllm+gptqkit" else 1), outcome.output["findings"]
