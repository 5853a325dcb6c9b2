"""Run lmdeploy's own Python loader on a CPU, and save every tensor that it hands to TurboMind.

Usage: CHECKPOINT... Each result goes beside its checkpoint, as NAME.handed. The native module is a recorder.
"""

import copy
import sys
import types
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

from safetensors.torch import save_file


class Settings(types.SimpleNamespace):
    """Stands in for any native config class."""

    data_type = None
    is_expert = None

    def __getattr__(self, name):
        if name == "rope":
            self.rope = Settings()
            return self.rope
        raise AttributeError(name)

    def clone(self):
        return copy.deepcopy(self)


class Module:
    """Stands in for a native module, and keeps the tensors that are copied into it."""

    def __init__(self, settings=None):
        self.children = {}
        self.tensors = {}

    def set_plan(self, plan):
        pass

    def add_child_raw(self, name, child):
        self.children[name] = child

    def param(self, name):
        slot = types.SimpleNamespace(byte_size=mock.ANY, copy_from=lambda values: self.tensors.update({name: values}))
        return types.SimpleNamespace(alloc=lambda shape, dtype: types.SimpleNamespace(type=dtype, **vars(slot)))

    def flat(self, prefix=""):
        """Every tensor of this module and those inside it, by its full name."""
        found = {prefix + name: values.clone() for name, values in self.tensors.items()}
        for name, child in self.children.items():
            found |= child.flat(f"{prefix}{name}.")
        return found


class Native(types.ModuleType):
    """Stands in for the native library, _turbomind."""

    DataType = mock.Mock()
    ActivationType = mock.Mock()
    DataFormat = mock.Mock()
    create_module = Module

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Settings if name.endswith(("Config", "Query")) else mock.MagicMock()


def import_loader():
    """The packages' own __init__ files would import servers and GPU code."""
    root = Path(find_spec("lmdeploy").origin).parent
    for name, path in (("lmdeploy", root), ("lmdeploy.turbomind", root / "turbomind")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    sys.modules["lmdeploy.turbomind"]._tm = Native("_turbomind")
    from lmdeploy.turbomind import converter, model_loader

    converter._get_executable_dtypes = lambda *_: {"float16", "bfloat16"}
    return converter, model_loader


def single_rank(root):
    """The context of the only rank, whose kernels take any weights as they are."""
    unchanged = Native.DataType.TYPE_INVALID
    plan = Settings(bridge=(1, 1, unchanged, unchanged), shape_constraints=((1, 1), (1, 1)), family="any")
    plan.gate_up = lambda *_: 0
    ranks = mock.Mock()
    for group in ("attn_tp", "mlp_tp", "ep", "model_tp"):
        getattr(ranks, f"{group}_rank").return_value = 0
    ranks.context.return_value = nullcontext()
    ranks.root.return_value = root
    ranks.gemm.return_value.get_weight_plan.return_value = plan
    return ranks


def main(*paths):
    converter, model_loader = import_loader()
    for path in paths:
        engine = converter.TurbomindEngineConfig(devices=[0])
        model, _, data_type = converter.get_tm_config(path, engine)
        root = Module()
        with mock.patch("torch.Tensor.cuda", lambda self, *_: self):
            model_loader.ModelLoader(model, single_rank(root), 1, path, data_type, engine).export()
        save_file(root.flat(), f"{path}.handed")


if __name__ == "__main__":
    main(*sys.argv[1:])
