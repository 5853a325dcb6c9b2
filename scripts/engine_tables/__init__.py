"""Draw facts from the source of engines' releases. Each engine has a module with `read_release(source)`."""
