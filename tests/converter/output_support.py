"""Looking at what a conversion left on disk."""

SMALL_SHARDS = {"to": "exllama", "max_shard_size": "200KB", "jobs": 1}


def contents(folder):
    """Every file's bytes, by its path in the folder."""
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())
