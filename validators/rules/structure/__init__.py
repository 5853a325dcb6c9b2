"""The checks that need no blueprint: they compare the stored layers with the config, and with each other."""
