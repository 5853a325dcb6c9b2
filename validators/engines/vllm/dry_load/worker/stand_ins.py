"""What stands in for the GPU, its compiled kernels and the other ranks.

vLLM is imported and configured as for a CPU, which needs no driver. The process of one model then poses as the GPU,
so that vLLM chooses its kernels and cuts its layers as it would there.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.metadata
import sys
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

_FIRST_WITH_BFLOAT16 = 80
_DEVICE_MEMORY = 80 << 30
_KERNEL_LIBRARIES = ("_C", "_moe_C", "_rocm_C")


def install_platform() -> None:
    """Give vLLM a platform that needs no device, whatever this machine has."""
    torch.set_num_threads(1)

    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    class DryPlatform(CpuPlatform):  # type: ignore[misc]
        """The CPU's attention and communication, without its demands on the config and the machine."""

        supported_dtypes: list[Any] = []

        @classmethod
        def check_and_update_config(cls, vllm_config: Any) -> None:
            """Leave the config as a GPU would have it."""

        @classmethod
        def import_kernels(cls) -> None:
            """No kernel is run."""

        @classmethod
        def get_cpu_architecture(cls) -> Any:
            return vllm.platforms.CpuArchEnum.OTHER

        @classmethod
        def uses_standalone_cpu_model_runner(cls) -> bool:
            return False

        @classmethod
        def get_device_total_memory(cls, device_id: int = 0) -> int:
            return _DEVICE_MEMORY

    vllm.platforms._current_platform = DryPlatform()
    name_gpu("sm80")


def stand_in_for_torchvision() -> None:
    """Many models import it, and none needs it to be built."""
    from transformers.utils import is_torchvision_available

    # transformers remembers this answer, and so is not fooled itself.
    if not is_torchvision_available():
        sys.meta_path.append(_HollowPackage("torchvision"))


def stand_in_for_streams() -> None:
    """Layers make streams and events as they are built, and use them only as they run."""
    torch.cuda.Stream = _Idle
    torch.cuda.Event = _Idle


def name_gpu(gpu: str) -> None:
    """Give the platform this GPU's name and float types, which is all that the making of a config asks."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    platform.get_device_name = staticmethod(lambda device_id=0: gpu)
    platform.supported_dtypes = [torch.bfloat16, torch.float16, torch.float32]
    if gpu.startswith("sm") and int(gpu.removeprefix("sm")) < _FIRST_WITH_BFLOAT16:
        platform.supported_dtypes.remove(torch.bfloat16)


def pose_as_gpu(gpu: str) -> None:
    """From here on, vLLM takes this process to run on the GPU. It cannot be undone."""
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.platforms.interface import DeviceCapability

    platform = type(current_platform)
    if gpu.startswith("gfx"):
        capability = _rocm_platform(gpu).get_device_capability()
        platform._enum = PlatformEnum.ROCM
    else:
        capability = DeviceCapability(*divmod(int(gpu.removeprefix("sm")), 10))
        platform._enum = PlatformEnum.CUDA
    platform.get_device_capability = staticmethod(lambda device_id=0: capability)
    for name in _KERNEL_LIBRARIES:
        setattr(torch.ops, name, _EveryKernel(getattr(torch.ops, name)))
    _assume_humming()


def pose_as_last_rank(ranks: int) -> None:
    """The last rank is the one whose share may reach past a tensor's end."""
    from vllm.distributed import get_ep_group, get_tp_group

    for group in (get_tp_group(), get_ep_group()):
        group.world_size = ranks
        group.rank_in_group = ranks - 1


def _rocm_platform(gpu: str) -> Any:
    """vLLM's own ROCm platform, imported anew so that it finds this architecture."""
    sys.modules.pop("vllm.platforms.rocm", None)
    sys.modules["amdsmi"] = None  # type: ignore[assignment]  # it would name this machine's own card
    with mock.patch.object(torch.cuda, "get_device_properties", return_value=SimpleNamespace(gcnArchName=gpu)):
        return importlib.import_module("vllm.platforms.rocm").RocmPlatform


def _assume_humming() -> None:
    """A release that requires the Humming kernels has them wherever it serves, if not in a Python without a GPU."""
    requirements = importlib.metadata.requires("vllm") or []
    chooser = sys.modules.get("vllm.model_executor.kernels.linear.mixed_precision.humming")
    if chooser and any(line.startswith("humming") and "extra ==" not in line for line in requirements):
        vars(chooser)["has_humming"] = lambda: True


class _Idle:
    """A stream or an event, on which nothing is ever queued."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass


class _EveryKernel:
    """A library of compiled kernels in which each one seems to be built."""

    def __init__(self, library: Any) -> None:
        self._library = library

    def __getattr__(self, name: str) -> Any:
        absent = mock.Mock(name=name, side_effect=ImportError(f"the kernel {name} cannot run in a dry load"))
        return getattr(self._library, name, absent)


class _HollowPackage(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets a package be imported that models name at the top of their files, and use only on inputs."""

    def __init__(self, package: str) -> None:
        self._package = package

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != self._package:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def anything(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return mock.MagicMock()

        vars(module)["__getattr__"] = anything
