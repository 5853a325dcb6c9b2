"""Follow the elements that a loader moves from a checkpoint's tensors to a model's parameters."""

from collections import Counter
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .blame import CopyError

_ATEN = torch.ops.aten
_FILLS = (_ATEN.fill_.Scalar, _ATEN.fill_.Tensor, _ATEN.zero_.default)
_DUPLICATES = (_ATEN.clone.default, _ATEN._to_copy.default)


def storage_of(tensor: Any) -> int:
    """What a tensor has in common with all its views. On the meta device there is no address to go by."""
    return int(tensor.untyped_storage()._cdata)


class Ledger(TorchDispatchMode):  # type: ignore[misc]
    """While it is entered, tensors stay on the meta device, and every copy is counted."""

    def __init__(self) -> None:
        super().__init__()
        self.written: Counter[int] = Counter()  # elements, by storage
        self.read: Counter[str] = Counter()  # elements, by the name of a followed tensor
        self.lost: set[str] = set()  # followed tensors whose count means nothing
        self.unevenly_cut: set[int] = set()  # storages of which the last rank may rightly hold less than the others
        self._names: dict[int, str] = {}
        self._kept: list[Any] = []  # a freed storage's number would be given out again

    def follow(self, name: str, tensor: Any) -> None:
        """Count what is read from this tensor, and from its copies, under the name."""
        self._names[storage_of(tensor)] = name
        self._kept.append(tensor)

    def __torch_dispatch__(self, operation: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if operation.is_view:
            return operation(*arguments, **options)
        if operation is _ATEN.copy_.default:
            return self._copy(arguments[0], arguments[1])
        if operation in _DUPLICATES and arguments[0].is_meta:
            if "device" in options:
                options = options | {"device": arguments[0].device}
            duplicate = operation(*arguments, **options)
            if name := self._name_of(arguments[0]):
                self.follow(name, duplicate)
            return duplicate
        if operation in _FILLS:
            self.written[storage_of(arguments[0])] += arguments[0].numel()
        for argument in tree_leaves(arguments):
            if name := self._name_of(argument):
                self.lost.add(name)
        return operation(*arguments, **options)

    def _copy(self, destination: Any, source: Any) -> Any:
        if not isinstance(source, torch.Tensor) or not (source.is_meta or destination.is_meta):
            destination.copy_(source)
        elif source.shape != destination.shape:
            _check_fit(source, destination)
        self.written[storage_of(destination)] += destination.numel()
        if name := self._name_of(source):
            self.read[name] += source.numel()
            if storage_of(destination) in self.unevenly_cut:
                self.lost.add(name)
        return destination

    def _name_of(self, value: Any) -> str | None:
        if not self._names or not isinstance(value, torch.Tensor):
            return None
        return self._names.get(storage_of(value))


def _check_fit(source: Any, destination: Any) -> None:
    try:
        source.expand(destination.shape)
    except RuntimeError:
        raise CopyError(f"a tensor of {list(source.shape)} does not fit into {list(destination.shape)}") from None
