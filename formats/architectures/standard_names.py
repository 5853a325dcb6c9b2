"""The names that loaders expect for modules and tensors that were saved under others."""

from gptqkit.formats.architectures import roles
from gptqkit.formats.model import Model


def standard_names(model: Model) -> dict[str, str]:
    """The standard name of each module and tensor that has another. Empty if two names would become one."""
    names = [*model.linears, *model.tensors]
    standard = {name: roles.standard_name(model.decoder_type, name) for name in names}
    if len(set(standard.values())) < len(names):
        return {}
    return {name: new for name, new in standard.items() if new != name}
