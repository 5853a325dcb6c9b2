"""What --gpu takes: the names that drivers print, sizes, and `auto`."""

import json
import shlex

import pytest

from gptqkit.formats.faults import CannotRunError
from gptqkit.formats.kernels.cards import CARDS
from gptqkit.formats.kernels.gpu import Gpu, parse_gpu

GIB = 2**30
MIB = 2**20
RELEASED_NAMES = {
    "sm60": "p100",
    "sm61": "p40 gtx1080",
    "sm70": "v100",
    "sm75": "t4 rtx2080 rtx2080ti 2080-ti",
    "sm80": "a100 a800 a30 sm_80 SM8.0 A-100",
    "sm86": "a10 a10g a40 a6000 rtxa6000 rtx3060 rtx3080 rtx3090 A-10-G",
    "sm89": "l4 l20 l40 l40s rtx4070 rtx4080 rtx4090 4090",
    "sm90": "h100 h200 h800 h20 gh200",
    "sm100": "b100 b200 gb200 GB-200",
    "sm120": "rtx5080 rtx5090",
    "gfx906": "mi50 mi60",
    "gfx908": "mi100",
    "gfx90a": "mi210 mi250 mi250x gfx90a",
    "gfx942": "mi300 mi300a mi300x mi325x",
    "gfx950": "mi350x mi355x",
    "gfx1100": "rx7900xt rx7900xtx w7900 7900xtx",
    "gfx1101": "rx7800xt",
    "gfx1201": "rx9070 rx9070xt r9700",
}


@pytest.mark.parametrize(
    ("text", "architecture", "flag", "gibibytes"),
    [
        ("Tesla T4", "sm75", "t4", 15),
        ("Tesla V100-SXM2-16GB", "sm70", "v100-16gb", 16),
        ("Tesla V100S-PCIE-32GB", "sm70", "v100s", 32),
        ("NVIDIA A100-SXM4-40GB", "sm80", "a100-40gb", 40),
        ("NVIDIA A100 80GB PCIe", "sm80", "a100-80gb", 80),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", "sm80", "a100-20gb", 20),
        ("NVIDIA A10G", "sm86", "a10g", 22.5),
        ("NVIDIA H100 80GB HBM3", "sm90", "h100", 80),
        ("NVIDIA H100 NVL", "sm90", "h100nvl", 94),
        ("NVIDIA H20-3e", "sm90", "h203e", 141),
        ("NVIDIA GH200 480GB", "sm90", "gh200-96gb", 96),
        ("NVIDIA GH200 144G HBM3e", "sm90", "gh200-144gb", 144),
        ("NVIDIA B300 SXM6 AC", "sm103", "b300", 270),
        ("NVIDIA GeForce RTX 4090", "sm89", "rtx4090", 24),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "sm89", "rtx4090laptop", 16),
        ("NVIDIA GeForce RTX 3050 6GB Laptop GPU", "sm86", "rtx3050laptop-6gb", 6),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "sm89", "rtx4070tisuper", 16),
        ("GeForce RTX 2070 with Max-Q Design", "sm75", "rtx2070", 8),
        ("Quadro RTX 6000", "sm75", "quadrortx6000", 24),
        ("NVIDIA RTX 6000 Ada Generation", "sm89", "rtx6000ada", 48),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "sm120", "rtxpro6000", 96),
        ("AMD Instinct MI300X", "gfx942", "mi300x", 192),
        ("AMD Instinct MI250X/MI250", "gfx90a", "mi250x", 64),
        ("AMD Radeon RX 7900 XTX", "gfx1100", "rx7900xtx", 24),
        ("AMD Radeon AI PRO R9700", "gfx1201", "r9700", 32),
        ("sm89 48GB", "sm89", "sm89-48gb", 48),
    ],
)
def test_a_name_as_drivers_print_it(text, architecture, flag, gibibytes):
    gpu = parse_gpu(text)
    assert gpu == Gpu(architecture, flag, gibibytes * GIB)
    assert parse_gpu(gpu.flag) == gpu


def test_released_names_keep_their_architecture():
    for architecture, names in RELEASED_NAMES.items():
        assert {parse_gpu(name).name for name in names.split()} == {architecture}


def test_every_card_has_a_flag_that_means_it():
    for name in CARDS:
        assert parse_gpu(name).flag == shlex.quote(name) == name


def test_a_card_of_several_sizes_is_taken_at_its_largest():
    assert parse_gpu("a100") == Gpu("sm80", "a100", 80 * GIB, size_assumed=True)


def test_an_architecture_has_no_memory():
    assert parse_gpu(None) == parse_gpu("sm80") == Gpu("sm80", None, None)


@pytest.mark.parametrize(("text", "meant"), [("RTX 4091", "rtx4090"), ("mi300z", "mi300x"), ("h1000", "h100")])
def test_an_unknown_name_suggests_the_nearest(text, meant):
    with pytest.raises(CannotRunError) as raised:
        parse_gpu(text)
    assert meant in raised.value.fix.partition("?")[0].split()


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Make a shell script one of the only programs on the PATH."""
    monkeypatch.setenv("PATH", str(tmp_path))
    for prefix in ("CUDA", "HIP", "ROCR"):
        monkeypatch.delenv(f"{prefix}_VISIBLE_DEVICES", raising=False)

    def install(program, script):
        (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / program).chmod(0o755)

    return install


def prints(output):
    return f"echo {shlex.quote(output if isinstance(output, str) else json.dumps(output))}"


def amd_smi_entry(name, architecture, mebibytes):
    asic = {"market_name": name, "target_graphics_version": architecture}
    return {"asic": asic, "vram": {"size": {"value": mebibytes, "unit": "MB"}}}


MI300X = amd_smi_entry("AMD Instinct MI300X", "gfx942", 196592)
RADEON = {"Card Series": "Navi 31 [Radeon RX 7900 XT/7900 XTX]", "GFX Version": "gfx1100"}


@pytest.mark.parametrize(
    ("program", "output", "expected"),
    [
        ("nvidia-smi", "NVIDIA H100 80GB HBM3, 81559, 9.0\n" * 2, Gpu("sm90", "h100", 81559 * MIB)),
        ("nvidia-smi", "NVIDIA GeForce RTX 4060 Ti, 8188, 8.9", Gpu("sm89", "rtx4060ti-8gb", 8188 * MIB)),
        ("nvidia-smi", "NVIDIA L4, 23034, 8.9", Gpu("sm89", "l4", 23034 * MIB)),
        ("nvidia-smi", "NVIDIA GB10, [N/A], 12.1", Gpu("sm121", "gb10", 128 * GIB)),
        ("nvidia-smi", "NVIDIA Unheard Of, 65536, 12.0", Gpu("sm120", "sm120-64gb", 64 * GIB)),
        ("amd-smi", [MI300X], Gpu("gfx942", "mi300x", 196592 * MIB)),
        ("amd-smi", {"gpu_data": [MI300X]}, Gpu("gfx942", "mi300x", 196592 * MIB)),
        (
            "rocm-smi",
            {"card0": RADEON | {"VRAM Total Memory (B)": str(24 * GIB)}, "system": {}},
            Gpu("gfx1100", "gfx1100-24gb", 24 * GIB),
        ),
    ],
)
def test_auto_asks_the_driver(install, program, output, expected):
    install(program, prints(output))
    assert parse_gpu("auto") == expected


def test_auto_asks_an_old_driver_for_less(install):
    install("nvidia-smi", 'case "$*" in *compute_cap*) exit 2;; esac; echo "Tesla T4, 15109"')
    assert parse_gpu("auto") == Gpu("sm75", "t4", 15109 * MIB)


def test_auto_takes_only_the_visible_cards(install, monkeypatch):
    install(
        "nvidia-smi", 'case "$*" in *--id=1*) ;; *) echo "Tesla T4, 15360, 7.5";; esac; echo "NVIDIA L4, 23034, 8.9"'
    )
    with pytest.raises(CannotRunError):
        parse_gpu("auto")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert parse_gpu("auto").flag == "l4"


def test_auto_passes_over_a_driver_that_fails(install, monkeypatch):
    install("nvidia-smi", "exit 9")
    install("amd-smi", prints([amd_smi_entry("AMD Radeon Graphics", "gfx1036", 512), MI300X]))
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    assert parse_gpu("auto").flag == "mi300x"


@pytest.mark.parametrize(
    ("program", "script"),
    [("other", ""), ("nvidia-smi", "exit 9"), ("nvidia-smi", ""), ("nvidia-smi", "echo what"), ("amd-smi", "echo {")],
)
def test_auto_without_a_usable_card_cannot_run(install, program, script):
    install(program, script)
    with pytest.raises(CannotRunError):
        parse_gpu("auto")
