"""`python -m jdet` is the `jdet` command."""

from jdet.cli import main

main()
