"""Writes a site's settings file, and runs the installed programs in subprocesses."""

import json
import subprocess
import sys
from pathlib import Path

BIN_DIRECTORY = Path(sys.executable).parent


def write_settings(site_directory, pacs_port, ae_title, bundle=None, extra_settings=""):
    """Write fundusd.toml for one PACS on the loopback interface, and return its path. `extra_settings` is TOML."""
    compute_section = f"[compute]\nbundle = '{bundle}'\n" if bundle else ""
    config_path = site_directory / "fundusd.toml"
    config_path.write_text(
        f"[archive]\npath = 'archive'\n{compute_section}"
        f"[[pacs]]\nname = 'main'\nhost = '127.0.0.1'\nport = {pacs_port}\nae_title = '{ae_title}'\n{extra_settings}"
    )
    return config_path


def run_program(program, *arguments, **options):
    """Run a program from the active virtual environment. `options` are passed to subprocess.run."""
    return subprocess.run([BIN_DIRECTORY / program, *map(str, arguments)], capture_output=True, text=True, **options)


def run_fundusd(*arguments, **options):
    return run_program("fundusd", *arguments, **options)


def get_status(config_path):
    return json.loads(run_fundusd("status", "--config", config_path, "--json", check=True).stdout)
