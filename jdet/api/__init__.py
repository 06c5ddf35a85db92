"""The workflows behind the commands. `jdet` itself exports them."""
