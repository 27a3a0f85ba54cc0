"""A disposable machine: a mount namespace with temporary overlays on /etc, /opt, /usr/local and /var."""

import shutil
import subprocess
import sys
import sysconfig
import zipfile
from importlib.metadata import version
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[2]
SEARCH_PATH = "/usr/local/bin:/usr/bin:/opt/interpreter/bin"
MOUNT_SCRIPT = """
mount -t tmpfs scratch "$1"
for directory in etc opt usr/local var; do
    layer="$1/$directory"
    mkdir -p "$layer/upper" "$layer/work"
    mount -t overlay scratch -o "lowerdir=/$directory,upperdir=$layer/upper,workdir=$layer/work" "/$directory"
done
mkdir /opt/checkout /opt/packages /opt/interpreter
mount --bind -o ro "$2" /opt/checkout
mount --bind -o ro "$3" /opt/packages
# The service cannot access a Python in a home directory, which is where pyenv installs it.
mount --bind -o ro "$4" /opt/interpreter
ldconfig /opt/interpreter/lib
echo ready
# Keep the namespace alive until stdin is closed.
read -r unused
"""


def find_unmet_requirement():
    """Return the reason why no SandboxMachine can be created, or None."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        return "The installer tests require root and mount namespaces"
    if Path("/etc/fundusd").exists():
        return "The installer tests require a machine on which fundusd is not installed"
    return None


class SandboxMachine:
    def __init__(self, scratch_directory):
        script_arguments = [scratch_directory, REPOSITORY_ROOT, sysconfig.get_path("purelib"), sys.base_prefix]
        self._namespace_process = subprocess.Popen(
            ["unshare", "--mount", "sh", "-ec", MOUNT_SCRIPT, "sh", *script_arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._namespace_process.stdout.readline() == b"ready\n"
        process_id = self._namespace_process.pid
        self.command_prefix = ["nsenter", f"--target={process_id}", "--mount", "env", "-i", f"PATH={SEARCH_PATH}"]

    def close(self):
        self._namespace_process.communicate()

    def get_host_path(self, sandbox_path):
        return Path(f"/proc/{self._namespace_process.pid}/root{sandbox_path}")

    def run_script(self, script):
        return subprocess.run([*self.command_prefix, "bash", "-ec", script], capture_output=True, text=True)

    def check_output(self, script):
        """Assert that `script` succeeds, and return its stdout followed by its stderr."""
        result = self.run_script(script)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr


def create_installation_kit(output_directory):
    """Imitate deploy/make-kit.sh without a network, using one wheel that refers to this checkout."""
    shutil.copytree(REPOSITORY_ROOT / "deploy", output_directory)
    (output_directory / "wheels").mkdir()
    distribution_name = f"fundusd-{version('fundusd')}"
    with zipfile.ZipFile(output_directory / "wheels" / f"{distribution_name}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("fundusd.pth", "/opt/checkout\n/opt/packages\n")
        for file_name, content in {
            "METADATA": f"Metadata-Version: 2.1\nName: fundusd\nVersion: {version('fundusd')}\nProvides-Extra: ldap\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "entry_points.txt": "[console_scripts]\nfundusd = daemon.cli:main\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"{distribution_name}.dist-info/{file_name}", content)
