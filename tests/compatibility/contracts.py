"""Collect the released names and values of the product as sets of strings.

Where possible, a collector drives the commands and the HTTP API, so it does not depend on Python names.
Help texts and descriptions are excluded. At a release, add the new entries to `snapshots/` with:

    python -m tests.compatibility.contracts
"""

import csv
import json
import re
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pydicom
import typer
from prometheus_client.parser import text_string_to_metric_families
from tenacity import Retrying, stop_after_delay, wait_fixed

REPOSITORY_ROOT = Path(__file__).parents[2]
SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
RELEASED_SITE = Path(__file__).with_name("releases") / "0.1.0.tar.xz"
RELEASED_SITE_PASSWORD = "a made-up password"
TIMEOUT_SECONDS = 300
GRADES = ("none", "mild", "moderate", "severe", "proliferative", "ungradable")
OUTCOMES = ("routine_recall", "early_recall", "retake", "refer", "urgent", "retake")
QUADRANT_PATTERN = re.compile(r"(superior|inferior|supero|infero)_?(nasal|temporal)", re.IGNORECASE)


def format_default(value):
    """Format `value` as JSON, with 1.0 written as 1, since they are the same JSON number."""
    if isinstance(value, list):
        return f"[{', '.join(map(format_default, value))}]"
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)


def flatten_schema(schema, definitions, path):
    """Yield the key paths, types, enum values and defaults of a JSON Schema, with `$ref` resolved."""
    if "default" in schema and not isinstance(schema["default"], dict):
        yield f"{path} default={format_default(schema['default'])}"
    if "$ref" in schema:
        yield from flatten_schema(definitions[schema["$ref"].rpartition("/")[2]], definitions, path)
    if "type" in schema:
        yield f"{path} type={schema['type']}"
    yield from (f"{path} value={value}" for value in schema.get("enum", ()))
    for alternative in schema.get("anyOf", ()):
        yield from flatten_schema(alternative, definitions, path)
    for key, child in schema.get("properties", {}).items():
        yield from flatten_schema(child, definitions, f"{path}.{key}")
    for keyword, suffix in (("items", "[]"), ("additionalProperties", ".*")):
        if isinstance(schema.get(keyword), dict):
            yield from flatten_schema(schema[keyword], definitions, path + suffix)


def flatten_model(model, name):
    schema = model.model_json_schema()
    return set(flatten_schema(schema, schema.get("$defs", {}), name))


def flatten_keys(value, path):
    """Yield the path of every key in a JSON value."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}.{key}"
            yield from flatten_keys(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from flatten_keys(child, f"{path}[]")


def flatten_command(command, path):
    yield path
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        is_argument = parameter in arguments
        names = [f"<{arguments.index(parameter)}>"] if is_argument else [*parameter.opts, *parameter.secondary_opts]
        for name in names:
            yield f"{path} {name}"
            if getattr(parameter, "is_flag", False):
                yield f"{path} {name} flag"
            if parameter.nargs == -1 or parameter.multiple:
                yield f"{path} {name} repeatable"
            if parameter.envvar:
                yield f"{path} {name} envvar={parameter.envvar}"
            if not parameter.required:
                yield f"{path} {name} optional"
            if isinstance(parameter.default, str | int | float):
                yield f"{path} {name} default={parameter.default}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flatten_command(subcommand, f"{path} {name}")


def flatten_dicom(path, name):
    """Yield the SOP class, series number, segment labels and coded concepts of a DICOM file."""
    dataset = pydicom.dcmread(path, stop_before_pixels=True)
    yield f"{name} class={dataset.SOPClassUID} series={dataset.SeriesNumber}"
    for segment in dataset.get("SegmentSequence", ()):
        yield f"{name} segment {segment.SegmentNumber}={segment.SegmentLabel}"
    for item in (item for element in dataset.iterall() if element.VR == "SQ" for item in element.value):
        if code_value := item.get("CodeValue") or item.get("LongCodeValue"):
            # The SR omits a quadrant with no lesion, so which quadrants appear depends on the weights.
            yield f"{name} code {item.CodingSchemeDesignator}:{QUADRANT_PATTERN.sub('<quadrant>', code_value)}"


def collect_commands():
    from daemon.cli import app as daemon_app
    from training.cli import app as training_app

    return {
        *flatten_command(typer.main.get_command(daemon_app), "fundusd"),
        *flatten_command(typer.main.get_command(training_app), "fundus-train"),
    }


def collect_settings():
    from daemon.settings import Settings

    return flatten_model(Settings, "settings")


def collect_model_formats():
    from monai_bundle.manifest import BranchConfig
    from training.recipe import Recipe

    return flatten_model(Recipe, "recipe") | flatten_model(BranchConfig, "branch")


def collect_weight_keys():
    from monai_bundle.manifest import ArchitectureConfig
    from monai_bundle.networks.ensemble import PosteriorEnsemble

    architectures = {
        "densenet": ArchitectureConfig(("a",), depths=(1, 1, 1), bands=4),
        "fc_densenet": ArchitectureConfig(("a",), depths=(1, 1, 1), use_fc_densenet=True),
        "convnext": ArchitectureConfig(("a",), depths=(1, 1, 1), is_teacher=True),
    }
    return {
        f"{name} {key}"
        for name, architecture in architectures.items()
        for key in PosteriorEnsemble(architecture, 2, "swag" if name == "densenet" else "swag-head").state_dict()
    }


def collect_schema():
    from storage.models.base import Base

    entries = set()
    for table in Base.metadata.tables.values():
        for column in table.columns:
            entries.add(f"{table.name}.{column.name}")
            entries.update(f"{table.name}.{column.name} value={name}" for name in getattr(column.type, "enums", ()))
    return entries


def build_command(*arguments):
    return [sys.executable, "-m", "daemon.cli", *map(str, arguments)]


def run_fundusd(*arguments):
    process = subprocess.run(
        build_command(*arguments), cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=TIMEOUT_SECONDS
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def extract_released_site():
    with tempfile.TemporaryDirectory() as directory, tarfile.open(RELEASED_SITE) as archive:
        archive.extractall(directory, filter="data")
        yield Path(directory)


def collect_results():
    """Collect the file names, result.json keys and DICOM codes that `fundusd analyze` writes."""
    from daemon.demo.synthetic_studies import encode_jpeg, load_retina_image, paint_lesions

    with extract_released_site() as site_directory:
        input_directory, output_directory = site_directory / "input", site_directory / "output"
        input_directory.mkdir()
        (input_directory / "lesions.jpg").write_bytes(encode_jpeg(paint_lesions(load_retina_image())))
        # Photographs 1 and 2 are the right and left eye. Photograph 3 is greyscale, and is skipped.
        for photograph_id, name in enumerate(("right", "left", "skipped"), 1):
            source_path = site_directory / f"archive/photographs/00000/{photograph_id}/source.dcm"
            source_path.copy(input_directory / f"{name}.dcm")
        run_fundusd("analyze", input_directory, "--out", output_directory, "--probabilities")
        entries = {f"file {path.name}" for path in output_directory.glob("*/*")}
        for path in output_directory.glob("*/result.json"):
            summary = json.loads(path.read_text())
            entries.update(flatten_keys(summary, f"result({summary['status']})"))
        for path in output_directory.glob("*/*.dcm"):
            entries.update(flatten_dicom(path, path.name))
    # Which measurements are absent depends on the weights.
    return {entry for entry in entries if ".not_measured." not in entry}


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()


def collect_status():
    """Collect the keys of `status --json` and of the webhook payload."""
    with extract_released_site() as site_directory, HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        config_path = site_directory / "fundusd.toml"
        with config_path.open("a") as config_file:
            config_file.write(f"[monitoring.webhook]\nurl = 'http://127.0.0.1:{server.server_port}/'\n")
        threading.Thread(target=server.handle_request, daemon=True).start()
        run_fundusd("summary", "--send", "--config", config_path)
        status = json.loads(run_fundusd("status", "--json", "--config", config_path))
    status["why"] = dict.fromkeys(status["why"])  # The nested keys are messages.
    return {*flatten_keys(status, "status"), *flatten_keys(server.payload, "webhook")}


def wait_until_passes(check):
    return Retrying(stop=stop_after_delay(TIMEOUT_SECONDS), wait=wait_fixed(0.2), reraise=True)(check)


def submit_form(client, path, **fields):
    response = client.post(path, data={"csrf": client.get("/login/state").json()["csrf"], **fields})
    assert not response.is_error, response.text


@contextmanager
def serve_site(site_directory):
    """Run `fundusd serve` with sending off and an unreachable PACS, and yield a logged-in HTTP client."""
    config_path, port = site_directory / "fundusd.toml", find_free_port()
    config_text = re.sub(r"port = \d+", f"port = {find_free_port()}", config_path.read_text())
    config_path.write_text(f"send = false\n{config_text}[review]\nport = {port}\n")
    with (
        subprocess.Popen(build_command("serve", "--config", config_path), cwd=REPOSITORY_ROOT) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=TIMEOUT_SECONDS, trust_env=False) as client,
    ):
        try:
            wait_until_passes(lambda: process.poll() is not None or client.get("/health"))
            submit_form(client, "/login", name="demo", password=RELEASED_SITE_PASSWORD)
            yield client
        finally:
            process.terminate()


def flatten_openapi(document):
    definitions = document["components"]["schemas"]
    yield from (f"openapi schema {name}" for name in definitions)
    for url, operations in document["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {url}"
            yield f"{route} operationId={operation['operationId']}"
            for parameter in operation.get("parameters", ()):
                yield from flatten_schema(parameter["schema"], definitions, f"{route} ?{parameter['name']}")
            schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
            yield from flatten_schema(schema, definitions, f"{route} response")


def flatten_verdict_reports(client, site_directory):
    """Amend case 1 with every grade and outcome, and yield the codes of the resulting reports."""
    for grade, outcome in zip(GRADES, OUTCOMES, strict=True):
        revision = re.search(r'name="revision" value="(\w+)"', client.get("/cases/1").text)[1]
        answers = {"right_grade": grade, "left_grade": "none", "left_oedema": "true", "outcome": outcome}
        submit_form(
            client,
            "/cases/1/verdict",
            revision=revision,
            note=f"Amended to {grade}.",
            left_segmentation_acceptable="true",
            **answers,
        )

    def list_report_paths():
        paths = list(site_directory.rglob("verdict-*.dcm"))
        assert len(paths) == len(GRADES) + 1
        return paths

    for path in wait_until_passes(list_report_paths):
        yield from flatten_dicom(path, "verdict.dcm")


def collect_service():
    """Collect the OpenAPI document, metric names, report URLs and verdict codes of a running site."""
    with extract_released_site() as site_directory, serve_site(site_directory) as client:
        entries = set(flatten_openapi(client.get("/api/openapi.json").json()))
        entries.update(flatten_keys(client.get("/health").json(), "health"))
        for family in text_string_to_metric_families(client.get("/metrics").text):
            for sample in family.samples if family.name.startswith("fundusd") else ():
                labels = (f"{key}={value}" if key == "state" else key for key, value in sample.labels.items())
                entries.update(f"metric {sample.name} {label}" for label in (f"type={family.type}", *labels))
        for url in re.findall(r"/reports/\w+\.csv", client.get("/reports").text):
            columns = next(csv.reader(client.get(url).content.decode("utf-8-sig").splitlines()))
            entries.update(f"GET {url} column={column}" for column in columns)
        entries.update(flatten_verdict_reports(client, site_directory))
    return entries


COLLECTORS = {
    "commands": collect_commands,
    "settings": collect_settings,
    "model_formats": collect_model_formats,
    "weight_keys": collect_weight_keys,
    "schema": collect_schema,
    "results": collect_results,
    "status": collect_status,
    "service": collect_service,
}


def read_snapshot(name):
    return set((SNAPSHOT_DIRECTORY / f"{name}.txt").read_text().splitlines())


def extend_snapshots():
    """Add the current entries to each snapshot. Existing entries are never removed."""
    for name, collect_entries in COLLECTORS.items():
        path = SNAPSHOT_DIRECTORY / f"{name}.txt"
        path.touch()
        path.write_text("".join(f"{entry}\n" for entry in sorted(read_snapshot(name) | collect_entries())))


if __name__ == "__main__":
    extend_snapshots()
