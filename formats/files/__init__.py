"""Bytes on disk: folders, JSON, safetensors and pickles."""
