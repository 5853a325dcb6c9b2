"""TRANSITIONAL: command.py imports this. The text of a probe is in validators/views/probe.py."""
