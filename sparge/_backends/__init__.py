"""The back ends. `host` and `gpu` have the same functions, and take checked arguments."""
