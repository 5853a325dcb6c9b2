"""lmdeploy: its generated table, and its facts by version range."""
