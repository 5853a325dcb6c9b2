"""The rules, and the checks that raise them."""
