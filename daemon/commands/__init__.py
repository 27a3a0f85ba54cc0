"""The subcommands that `daemon.cli` registers.

Command functions import their dependencies lazily, so that `--help` starts quickly. Option names are released, so each
is spelled out and none is derived from a parameter name.
"""
