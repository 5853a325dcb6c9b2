"""Compare what the quantization config says with what the tensors are.

Finding a module's scheme may match many patterns, so it is done once here, for the checks of every topic.
"""

from collections.abc import Iterator
from dataclasses import replace

from gptqkit.formats.architectures import roles
from gptqkit.formats.faults import Fault
from gptqkit.formats.layouts.base import QuantMethod
from gptqkit.formats.model import Model
from gptqkit.validators.rules import declared_settings, head, module_lists
from gptqkit.validators.rules.subject import Subject


def check_quantization_config(subject: Subject) -> Iterator[Fault]:
    """Check which modules the config says are packed, and the settings that it gives each."""
    model = subject.model
    quantization = model.quantization
    if model.layout.is_workspace or not model.layout.is_packed or not quantization.copies:
        return
    if model.layout.method is QuantMethod.GPTQKIT:
        # These layouts are read by their config, so a wrong setting has already failed the reading.
        yield from module_lists.check_prepacked_entries(model)
        return

    # compressed-tensors lists the head like any module. The others have a switch for it.
    head_has_switch = model.layout.method is not QuantMethod.COMPRESSED_TENSORS
    schemes = {name: quantization.scheme(name) for name in model.linears}
    for name, linear in model.linears.items():
        scheme = schemes[name]
        if head_has_switch and roles.is_head(name):
            yield from head.check_packed_head_is_declared(model, linear)
        else:
            yield from module_lists.check_packed_module(model, linear, scheme)
        if scheme is not None:
            yield from declared_settings.check_packing(model, linear, scheme)

    yield from _check_declared_head(model)
    yield from module_lists.check_dense_modules(model)
    yield from module_lists.check_dynamic_rules(model, schemes)

    declared = {name: scheme for name, scheme in schemes.items() if scheme is not None}
    yield from declared_settings.check_desc_act(subject, declared)
    yield from declared_settings.check_sym(subject, declared)


def _check_declared_head(model: Model) -> Iterator[Fault]:
    """Check that a head which is declared packed is so, and name the key that declares it."""
    for fault in head.check_declared_head_is_packed(model):
        if model.quantization.head_is_in_extra_config:
            message = "`extra_config` says that the head is packed, but it is not."
            fix = "Remove that entry. Or else, `gptqkit convert SRC DST --to gptq` writes a copy without it."
            yield replace(fault, message=message, fix=fix)
        else:
            yield fault


CHECKS = (check_quantization_config,)
