"""A raw folder: one file for each tensor, named after it, with its row-major bytes and no header.

Only the layout knows the dtypes and shapes. Given those, a file is a StoredTensor at offset 0.
"""

import math
from collections.abc import Iterable

from gptqkit.formats.containers.offset_writer import FilePlan
from gptqkit.formats.dtypes import DType, Shape


def plan_raw_folder(folder: str, tensors: Iterable[tuple[str, tuple[DType, Shape]]]) -> FilePlan:
    """Plan a file in `folder` for each of these tensors, given as its name with its dtype and shape."""
    names = []
    files = []
    sizes = {}
    for name, (dtype, shape) in tensors:
        file = f"{folder}/{name}"
        names.append(name)
        files.append(file)
        sizes[file] = math.prod(shape) * dtype.itemsize
    return FilePlan(sizes, names, files, offsets=[0] * len(files))
