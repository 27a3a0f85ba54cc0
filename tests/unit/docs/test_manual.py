"""The manual matches the code."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

from daemon.settings import Settings
from scripts.generate_reference import DOCS_DIRECTORY, GENERATORS, list_commands, render_page
from storage.domain.states import DELIVERY_TRANSITIONS, PHOTOGRAPH_TRANSITIONS
from storage.domain.triage import Reason
from storage.models.base import Base

REPOSITORY_ROOT = DOCS_DIRECTORY.parent
PAGE_PATHS = [
    *sorted(REPOSITORY_ROOT.glob("*.md")),
    *sorted(DOCS_DIRECTORY.rglob("*.md")),
    REPOSITORY_ROOT / "monai_bundle/docs/README.md",
]
SOURCE_PACKAGES = ("daemon", "monai_bundle", "storage", "training")


def read_page(page_name):
    return (DOCS_DIRECTORY / page_name).read_text()


def list_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def flatten_settings_defaults(schema, definitions, key_prefix=""):
    """Return each setting's default by dotted key. This uses the JSON Schema, which the generator does not."""
    defaults = {}
    for key, key_schema in schema["properties"].items():
        alternatives = [key_schema, key_schema.get("items", {}), *key_schema.get("anyOf", ())]
        references = [definitions[item["$ref"].rpartition("/")[2]] for item in alternatives if "$ref" in item]
        if references and "properties" in references[0]:
            defaults |= flatten_settings_defaults(references[0], definitions, f"{key_prefix}{key}.")
        else:
            defaults[key_prefix + key] = key_schema.get("default")
    return defaults


@pytest.mark.parametrize("page_name", GENERATORS)
def test_generated_page_in_repository_is_current(page_name):
    assert read_page(page_name) == render_page(page_name), "Run `make docs`."


def test_settings_reference_lists_every_key_with_its_default():
    documented_defaults = {}
    for section in read_page("reference/settings.md").split("\n## "):
        heading = re.match(r"`\[+([\w.]+)", section)
        for key, default in re.findall(r"^\| `([a-z_]+)` \| (?:`(.*?)`|required|unset) \|", section, re.MULTILINE):
            value = tomllib.loads(f"value = {default}")["value"] if default else None
            documented_defaults[f"{heading[1]}.{key}" if heading else key] = value
    schema = Settings.model_json_schema()
    assert documented_defaults == flatten_settings_defaults(schema, schema["$defs"])


def test_command_reference_lists_every_command():
    assert re.findall(r"^## `(.*)`", read_page("reference/commands.md"), re.MULTILINE) == list(list_commands())


def test_schema_reference_lists_every_table():
    assert set(re.findall(r"^### `(.*)`", read_page("reference/schema.md"), re.MULTILINE)) == set(Base.metadata.tables)


def test_metric_reference_lists_every_released_metric_and_alert():
    snapshot = (REPOSITORY_ROOT / "tests/compatibility/snapshots/service.txt").read_text()
    alert_rules = (REPOSITORY_ROOT / "deploy/alerts.yml").read_text()
    expected_names = {*re.findall(r"metric (\w+)", snapshot), *re.findall(r"alert: (\w+)", alert_rules)}
    assert expected_names
    assert expected_names <= set(re.findall(r"`(\w+)`", read_page("reference/metrics.md")))


def test_triage_reference_lists_reasons_in_order_of_urgency():
    assert re.findall(r"^\| `(\w+)`", read_page("reference/triage.md"), re.MULTILINE) == list(reversed(Reason))


def test_state_machine_page_lists_exactly_the_allowed_transitions():
    rows = re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", read_page("design/state-machines.md"), re.MULTILINE)
    documented_transitions = {state: set(re.findall(r"`(\w+)`", next_states)) for state, next_states in rows}
    assert documented_transitions == {**PHOTOGRAPH_TRANSITIONS, **DELIVERY_TRANSITIONS}


def test_example_commands_in_manual_exist_with_their_options():
    code_blocks = (block for path in PAGE_PATHS for block in path.read_text().split("```")[1::2])
    command_lines = [
        command_line
        for block in code_blocks
        for command_line in re.findall(r"^(?:sudo |\S*/)?((?:fundusd|fundus-train) [^#|\n]*)", block, re.MULTILINE)
    ]
    commands = list_commands()
    assert command_lines
    for command_line in command_lines:
        matches = [command for name, command in commands.items() if f"{command_line} ".startswith(f"{name} ")]
        assert len(matches) == 1, command_line
        valid_options = {"--help", *(option for parameter in matches[0].params for option in parameter.opts)}
        assert set(re.findall(r"--[\w-]+", command_line)) <= valid_options, command_line


def test_relative_links_in_manual_resolve():
    broken_links = []
    for page_path in PAGE_PATHS:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page_path.read_text()):
            target_path = page_path.parent / target if target else page_path
            if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
                broken_links.append(f"{page_path.name}: {target}#{anchor}")
    assert broken_links == []


def test_source_paths_and_symbols_in_manual_exist():
    """A page names a file as `package/module.py`, and a definition in it as `package/module.py::name`."""
    directories = "|".join((*SOURCE_PACKAGES, "benchmarks", "deploy", "scripts", "tests"))
    missing_references = []
    for page_path in PAGE_PATHS:
        for path, symbol in re.findall(rf"`((?:{directories})/[\w/.]*)(?:::(\w+))?`", page_path.read_text()):
            source_path = REPOSITORY_ROOT / path
            if not source_path.exists() or (symbol and symbol not in list_defined_names(source_path)):
                missing_references.append(f"{page_path.name}: {path} {symbol}")
    assert missing_references == []


def list_defined_names(source_path):
    return {
        node.id if isinstance(node, ast.Name) else node.name
        for node in ast.walk(ast.parse(source_path.read_text()))
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    }


def test_module_map_lists_every_subpackage():
    module_map = read_page("design/modules.md")
    subpackages = [
        Path(package, path.parent.name)
        for package in SOURCE_PACKAGES
        for path in (REPOSITORY_ROOT / package).glob("*/__init__.py")
    ]
    assert subpackages
    assert [path for path in subpackages if f"`{path}/`" not in module_map] == []


def test_troubleshooting_page_quotes_messages_that_exist():
    source_text = "".join(
        path.read_text() for package in SOURCE_PACKAGES for path in (REPOSITORY_ROOT / package).rglob("*.py")
    )
    quoted_messages = re.findall(r"^\| `(.*?)` \|", read_page("how-to/troubleshoot.md"), re.MULTILINE)
    assert quoted_messages
    assert [message for message in quoted_messages if message not in source_text] == []
