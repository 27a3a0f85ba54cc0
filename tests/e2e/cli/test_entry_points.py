import subprocess
import sys
from importlib.metadata import version

from typer.testing import CliRunner

from daemon.cli import app
from training.cli import TRAIN_EXTRA_MODULES

WITHOUT_EXTRA_SCRIPT = f"""
import sys

class MissingExtraFinder:
    def find_spec(self, name, *_):
        if name in {TRAIN_EXTRA_MODULES}:
            raise ModuleNotFoundError(name=name)

sys.meta_path.insert(0, MissingExtraFinder())
from training.cli import main
main()
"""


def test_fundusd_version_option_prints_installed_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"fundusd {version('fundusd')}\n")


def test_fundus_train_without_extra_names_extra(tmp_path):
    command = [sys.executable, "-c", WITHOUT_EXTRA_SCRIPT, "evaluate", "idrid", "--data", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert "Install the `train` extra" in process.stderr
    assert "Traceback" not in process.stderr
