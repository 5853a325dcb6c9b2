import runpy

from support import ROOT

from gptqkit.formats.architectures.loader_table import TABLE
from gptqkit.formats.architectures.setting_types import TYPES_TABLE


def test_loader_table_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "generate_loader_table.py"))
    assert TABLE.read_text().splitlines() == script["table_text"]().splitlines(), "run scripts/generate_loader_table.py"
    assert TYPES_TABLE.read_text().splitlines() == script["table_text"](script["types_of"]).splitlines()
