"""A conversion frees the page cache behind itself."""

import pytest
from support import LLAMA, make_checkpoint

import gptqkit
from gptqkit.converter import schedule
from gptqkit.formats import workers


@pytest.mark.parametrize("layout", ["marlin", "turbomind"])
def test_most_of_the_output_is_evicted_and_only_once_it_is_written(tmp_path, monkeypatch, layout):
    source = make_checkpoint(tmp_path / "source", LLAMA | {"num_hidden_layers": 8})
    evicted = []

    def note(path, start, stop):
        evicted.append((path.name, start, path.read_bytes()[start:stop]))

    monkeypatch.setattr(workers, "_BATCH_BYTES", 1)
    monkeypatch.setattr(schedule, "_LARGEST_PAGE_BYTES", 4096)
    monkeypatch.setattr(schedule, "evict", note)
    assert gptqkit.convert(source, tmp_path / "out", to=layout).ok

    final = {path.name: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert all(final[name][start : start + len(content)] == content for name, start, content in evicted)
    assert sum(len(content) for _, _, content in evicted) > sum(map(len, final.values())) / 2
