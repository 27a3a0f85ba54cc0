"""Runs the installer, and the unit's ExecStart command as the unit's user. The test acts as the service manager."""

import re
import shlex
import shutil
import signal
import socket
import subprocess
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import date

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydicom.encaps import encapsulate

from daemon.demo.embedded_pacs import AE_TITLE, EmbeddedPacs
from daemon.demo.synthetic_studies import create_ophthalmic_photograph, encode_jpeg
from daemon.triage.case_rules import triage_case
from storage.database.engine import Database
from storage.domain.dicom_entities import Eye, PatientIdentity, Study
from storage.repositories.batch_runs import start_batch_run
from storage.repositories.unit_of_work import DataStore
from tests.support.machine import REPOSITORY_ROOT, SandboxMachine, create_installation_kit, find_unmet_requirement
from tests.support.orthanc import find_free_port

DEPLOY_DIRECTORY = REPOSITORY_ROOT / "deploy"
UNIT_SETTINGS = dict(re.findall(r"^(\w+)=(.*)$", (DEPLOY_DIRECTORY / "fundusd.service").read_text(), re.MULTILINE))
CONFIG_PATH = "/etc/fundusd/fundusd.toml"
UNIT_PATH = "/etc/systemd/system/fundusd.service"
TIMEOUT_SECONDS = 300


@pytest.fixture(scope="module")
def machine(tmp_path_factory, quick_bundle):
    if skip_reason := find_unmet_requirement():
        pytest.skip(skip_reason)
    with closing(SandboxMachine(tmp_path_factory.mktemp("machine"))) as sandbox:
        create_installation_kit(sandbox.get_host_path("/opt/kit"))
        shutil.copytree(quick_bundle, sandbox.get_host_path("/opt/bundle"))
        sandbox.check_output("chmod -R a+rX /opt/bundle; /opt/kit/install.sh --extras ldap")
        yield sandbox


def require_program(program, debian_package):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed (Debian: {debian_package})")


def write_machine_settings(machine, pacs_port, review_port, extra_settings=""):
    machine.get_host_path(CONFIG_PATH).write_text(
        f"archive.path = '/var/lib/fundusd'\ncompute.bundle = '/opt/bundle'\nreview.port = {review_port}\n"
        f"[[pacs]]\nname = 'main'\nhost = '127.0.0.1'\nport = {pacs_port}\nae_title = '{AE_TITLE}'\n{extra_settings}"
    )


@dataclass
class RunningService:
    process: subprocess.Popen
    notify_socket: socket.socket
    http_client: httpx.Client

    def wait_for_notification(self, expected_assignment):
        """Return the assignments of the next sd_notify message that includes `expected_assignment`."""
        while expected_assignment not in (assignments := self.notify_socket.recv(999).decode().split("\n")):
            pass
        return assignments


@contextmanager
def start_service(machine, pacs_port, extra_settings, log_path):
    review_port = find_free_port()
    socket_name = f"fundusd-test-{uuid.uuid4()}"
    # An unfinished batch run makes the service start one immediately.
    archive_directory = log_path.with_name("archive")
    with closing(Database(archive_directory)) as database, DataStore(database, triage_case).begin_write() as unit:
        start_batch_run(unit, unit.now)
    machine.check_output(
        "find /var/lib/fundusd -mindepth 1 -delete\n"
        f"install -m 600 -o fundusd -g fundusd {archive_directory}/ledger.sqlite /var/lib/fundusd"
    )
    write_machine_settings(machine, pacs_port, review_port, extra_settings)
    command_line = [
        *machine.command_prefix,
        *UNIT_SETTINGS["Environment"].split(),
        f"NOTIFY_SOCKET=@{socket_name}",
        "WATCHDOG_USEC=800000",
        *("setpriv", "--reuid", UNIT_SETTINGS["User"], "--regid", UNIT_SETTINGS["Group"]),
        *("--clear-groups", "--no-new-privs"),
        *shlex.split(UNIT_SETTINGS["ExecStart"]),
    ]
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket,
        httpx.Client(base_url=f"http://127.0.0.1:{review_port}", trust_env=False, timeout=TIMEOUT_SECONDS) as client,
        log_path.open("w") as log_file,
    ):
        notify_socket.bind(f"\0{socket_name}")
        notify_socket.settimeout(TIMEOUT_SECONDS)
        process = subprocess.Popen(command_line, stdout=log_file, stderr=log_file, umask=int(UNIT_SETTINGS["UMask"], 8))
        try:
            yield RunningService(process, notify_socket, client)
        finally:
            process.kill()
            process.wait()


def create_traceable_photographs(small_jpegs):
    """Create a valid, a corrupt and a monochrome photograph. Every identifier contains ZQX or 777777."""
    patient = PatientIdentity("HOSPITAL", "ZQX-ID", "ZQX^Name", "19031129")
    study = Study("1.2.777777.1", patient, date.today(), "ZQX-ACCESSION", "ZQX study")
    photographs = [create_ophthalmic_photograph(small_jpegs[Eye.LEFT], study, Eye.LEFT) for _ in range(3)]
    for index, photograph in enumerate(photographs):
        photograph.SeriesInstanceUID = f"1.2.777777.2.{index}"
        photograph.SOPInstanceUID = photograph.file_meta.MediaStorageSOPInstanceUID = f"1.2.777777.3.{index}"
    _, corrupt, monochrome = photographs
    corrupt.PixelData = corrupt.PixelData[:60] + bytes(len(corrupt.PixelData) - 60)
    monochrome.PhotometricInterpretation = "MONOCHROME2"
    monochrome.SamplesPerPixel = 1
    grey_pixels = np.zeros((monochrome.Rows, monochrome.Columns), np.uint8)
    monochrome.PixelData = encapsulate([encode_jpeg(grey_pixels)])
    return photographs


def test_alert_rules_with_simulated_series_fire_as_expected():
    require_program("promtool", "prometheus")
    subprocess.run(["promtool", "check", "rules", DEPLOY_DIRECTORY / "alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", DEPLOY_DIRECTORY / "alerts.test.yml"], check=True)


def test_installed_unit_passes_systemd_verification_and_security_analysis(machine):
    require_program("systemd-analyze", "systemd")
    assert machine.check_output(f"systemd-analyze verify {UNIT_PATH}") == ""
    machine.check_output(f"systemd-analyze security --offline=true --threshold=25 {UNIT_PATH}")


def test_installer_repeated_keeps_settings_data_extras_and_previous_release(machine):
    permissions = machine.check_output(f"stat -c '%U %G %a' {CONFIG_PATH} /var/lib/fundusd")
    assert permissions == "root fundusd 640\nfundusd fundusd 700\n"
    assert "0 photographs" in machine.check_output(f"echo '# edited' >>{CONFIG_PATH}; cd /root; fundusd status")
    first_release = machine.check_output("readlink /opt/fundusd/current")

    machine.check_output("mkdir /opt/fundusd/releases/obsolete; /opt/kit/install.sh")

    assert machine.check_output("readlink /opt/fundusd/previous") == first_release
    assert machine.check_output("readlink /opt/fundusd/current") != first_release
    assert len(machine.check_output("ls /opt/fundusd/releases").split()) == 2
    assert machine.check_output(f"tail -1 {CONFIG_PATH}; cat /opt/fundusd/current/extras") == "# edited\nldap\n"
    assert machine.check_output("stat -c %U /var/lib/fundusd/ledger.sqlite") == "fundusd\n"


def test_installer_failure_keeps_current_release(machine):
    list_releases_script = "ls /opt/fundusd/releases; readlink /opt/fundusd/current"
    expected_releases = machine.check_output(list_releases_script)
    assert "The extras are" in machine.run_script("/opt/kit/install.sh --extras postgres").stderr
    corrupt_kit_script = "cp -r /opt/kit /opt/corrupt; truncate -s 99 /opt/corrupt/wheels/*; /opt/corrupt/install.sh"
    assert machine.run_script(corrupt_kit_script).returncode != 0
    assert machine.check_output(list_releases_script) == expected_releases


def test_install_guide_commands_run_verbatim_succeed(machine):
    first_code_block = (REPOSITORY_ROOT / "docs/how-to/install.md").read_text().split("```")[1]
    commands = re.findall(r"^sudo (fundusd .*)", first_code_block, re.MULTILINE)
    with EmbeddedPacs() as pacs:
        write_machine_settings(machine, pacs.port, find_free_port())
        output = machine.check_output("\n".join(f"echo 'a made-up password' | {command}" for command in commands))
    assert "answers" in output
    assert "reviewer" in machine.check_output("fundusd accounts list")


def test_service_batch_run_leaks_no_identifier_and_stops_cleanly(
    machine, small_jpegs, start_mail_server, webhook, tmp_path
):
    require_program("promtool", "prometheus")
    mail_server = start_mail_server()
    log_path = tmp_path / "journal"
    monitoring_settings = (
        f"[monitoring.webhook]\nurl = '{webhook.url}'\n"
        f"[monitoring.mail]\nhost = '127.0.0.1'\nport = {mail_server.port}\n"
        "security = 'none'\nsender = 'f@example.org'\nto = ['it@example.org']\n"
    )
    with (
        EmbeddedPacs(create_traceable_photographs(small_jpegs)) as pacs,
        start_service(machine, pacs.port, monitoring_settings, log_path) as service,
    ):
        service.wait_for_notification("READY=1")
        health_response = service.http_client.get("/health")
        assert service.http_client.get("/api/cases").status_code == 401
        while webhook.requests.empty():
            service.wait_for_notification("WATCHDOG=1")
        metrics = service.http_client.get("/metrics").text
        machine.check_output("install -d -o fundusd /var/backups/fundusd; fundusd backup /var/backups/fundusd")
        service.process.send_signal(signal.SIGTERM)
        service.wait_for_notification("STOPPING=1")
        assert service.process.wait(TIMEOUT_SECONDS) == 0

    mail_message = mail_server.handler.get_nowait()
    _, webhook_body = webhook.requests.get_nowait()
    log_text = log_path.read_text()
    assert (health_response.status_code, health_response.json()) == (200, {"status": "ok"})
    assert [webhook_body["counts"][state] for state in ("analysed", "failed", "skipped")] == [1, 1, 1]
    assert "needs attention" in mail_message["Subject"]
    assert 'fundusd_photographs{state="delivered"} 1.0' in metrics
    subprocess.run(["promtool", "check", "metrics"], input=metrics, text=True, check=True)
    metric_names = {family.name for family in text_string_to_metric_families(metrics)}
    assert set(re.findall(r"fundusd_\w+", (DEPLOY_DIRECTORY / "alerts.yml").read_text())) <= metric_names
    assert all(re.fullmatch(r'<\d>\{"time": .*\}', line) for line in log_text.splitlines())
    assert '<4>{"time"' in log_text
    assert '"analysed": 1' in log_text

    assert machine.run_script("grep -rq ZQX-ID /var/lib/fundusd").returncode == 0
    file_names = machine.check_output("find /var/lib/fundusd /var/backups/fundusd")
    for output in (log_text, metrics, mail_message.get_content(), str(webhook_body), file_names):
        assert not re.search(r"ZQX|1\.2\.777777|1903-?11-?29", output)
    assert machine.check_output("find /var/lib/fundusd -perm /077 -o ! -user fundusd") == ""


def test_watchdog_with_stalled_batch_is_not_notified(machine, tmp_path):
    extra_settings = "timeout = 3600\n[monitoring]\nstall_minutes = 0.01\n"
    with (
        socket.create_server(("127.0.0.1", 0)) as unresponsive_pacs,
        start_service(machine, unresponsive_pacs.getsockname()[1], extra_settings, tmp_path / "journal") as service,
    ):
        assert "WATCHDOG=1" not in service.wait_for_notification("STATUS=The batch is stuck.")
        response = service.http_client.get("/health")
        assert (response.status_code, response.json()) == (503, {"status": "the batch is stuck"})
