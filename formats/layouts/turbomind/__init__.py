"""The lmdeploy 0.7.3 workspace: one headerless file for each fused, padded, per-rank tensor, and config.yaml."""
