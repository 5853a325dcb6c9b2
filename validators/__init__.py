"""Findings, rules, engine profiles, the proof of equality, and reports."""
