"""Convert with fold, pad and rescale applied whether or not the layout needs them."""

import json

import gptqkit
from gptqkit.converter import layout_planner
from gptqkit.converter.fitting import fit
from gptqkit.converter.rewrites.fold import fold, foldable
from gptqkit.converter.rewrites.pad import pad

# No tiny width is a multiple of it, so every MLP grows.
MULTIPLE = 7 * 32


def repair(monkeypatch, source, destination, rescaled=()):
    """Fold and pad all that can be, and rescale two groups of each down projection in `rescaled`."""

    def repair_and_fit(draft, demands):
        folded = fold(draft, foldable(draft))
        return fit(pad(folded, MULTIPLE) or folded, demands)

    entries = []
    for module in rescaled:
        entries.append({"module": module, "group": 0, "exponent": 2})
        entries.append({"module": module, "group": 1, "exponent": -1})
    probe_report = destination.with_suffix(".json")
    probe_report.write_text(json.dumps({"rescale": entries}))
    monkeypatch.setattr(layout_planner, "fit", repair_and_fit)
    return gptqkit.convert(source, destination, to="gptq", rescale_from=probe_report, jobs=1)


def width_of(tensors, down):
    return len(tensors[f"{down}.g_idx"])


def is_in_order(tensors, down):
    g_idx = tensors[f"{down}.g_idx"]
    return bool((g_idx[1:] >= g_idx[:-1]).all())
