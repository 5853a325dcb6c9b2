"""Find the modules that a checkpoint stores dense, which its label may have to name."""

import re

from gptqkit.formats.architectures import roles
from gptqkit.formats.model import Model

# Matrices that are looked up, or used in some other way than as an nn.Linear.
_NOT_LINEAR = re.compile(r"emb|^w[pt]e$|norm|^ln|bias|token|query$|^shared$")
# All of a block's experts in one tensor, as transformers 5 holds them and as Granite stores them.
_STACKED_EXPERTS = re.compile(r"(.*)\.(?:experts\.(?:gate_up|up|down)_proj|(?:input|output)_linear)(?:\.weight)?")


def unpacked_weights(model: Model) -> dict[str, int]:
    """Every module that has a plain `weight`, with that tensor's number of dimensions."""
    weights = {}
    for name, tensor in model.tensors.items():
        if name.endswith(".weight"):
            weights[name.removesuffix(".weight")] = len(tensor.shape)
    return weights


def _matrices(model: Model) -> list[str]:
    return [module for module, dimensions in unpacked_weights(model).items() if dimensions == 2]


def dense_modules(model: Model) -> list[str]:
    """The matrices in numbered blocks, but routers."""
    return [module for module in _matrices(model) if "*" in roles.wildcard(module) and not roles.is_router(module)]


def dense_linears(model: Model) -> list[str]:
    """The dense linear modules, with or without a layer number, but routers and the head."""
    return [module for module in _matrices(model) if _is_plain_linear(module)]


def _is_plain_linear(module: str) -> bool:
    if _is_router(module) or roles.is_head(module):
        return False
    leaf = roles.leaf(module)
    return "proj" in leaf or not _NOT_LINEAR.search(leaf)


def dense_routers(model: Model) -> list[str]:
    return [module for module in _matrices(model) if _is_router(module)]


def _is_router(module: str) -> bool:
    """Some families hold a router's matrix one level down, as `router.layer`."""
    return roles.is_router(module) or ".router." in module


def dense_heads(model: Model) -> list[str]:
    return [module for module in _matrices(model) if roles.is_head(module)]


def dense_expert_blocks(model: Model) -> list[str]:
    """The blocks whose experts are stored dense and stacked."""
    matches = (_STACKED_EXPERTS.fullmatch(name) for name, tensor in model.tensors.items() if len(tensor.shape) == 3)
    return list(dict.fromkeys(f"{match[1]}.experts" for match in matches if match))
