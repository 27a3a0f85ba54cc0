"""Generate the parts of the manual that repeat the code: python -m scripts.generate_reference

In each page, the text after GENERATED_MARKER is replaced. The text before it is written by hand.
"""

import ast
import dataclasses
import inspect
import itertools
import json
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python
from sqlalchemy import Column

from daemon.cli import app as daemon_app
from daemon.settings import Settings
from daemon.settings.base import SettingsSection
from storage.models import alerts, auth, batch, reporting, review, screening
from storage.models.base import Base
from training.classifier_recipe import ClassifierRecipe
from training.cli import app as training_app
from training.recipe import Recipe

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
GENERATED_MARKER = "<!-- `make docs` generates the rest of this page from the code. -->"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def format_row(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([format_row(headings), "|---" * len(headings) + "|", *map(format_row, rows)])


def read_attribute_docstrings(cls: type) -> dict[str, str]:
    """Return the string literals that follow annotated attributes in `cls` and its bases, by attribute name."""
    docstrings = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] in ("daemon", "monai_bundle", "storage", "training"):
            [class_node] = ast.parse(inspect.getsource(base)).body
            for statement, next_statement in itertools.pairwise(typing.cast(ast.ClassDef, class_node).body):
                match statement, next_statement:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                        docstrings[name] = text
    return docstrings


def find_section_class(annotation: Any) -> type | None:
    """Return the model or dataclass inside a field's annotation, or None if the field is not a TOML table."""
    if typing.get_origin(annotation):
        return next(filter(None, map(find_section_class, typing.get_args(annotation))), None)
    if not isinstance(annotation, type) or issubclass(annotation, RootModel):
        return None
    return annotation if issubclass(annotation, BaseModel) or dataclasses.is_dataclass(annotation) else None


def get_fields(section_class: type) -> dict[str, FieldInfo]:
    if issubclass(section_class, BaseModel):
        return section_class.model_fields
    annotations = typing.get_type_hints(section_class, include_extras=True)
    return {
        field.name: FieldInfo.from_annotated_attribute(annotations[field.name], field)
        for field in dataclasses.fields(typing.cast(Any, section_class))
    }


def format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return "unset" if default is None else f"`{json.dumps(to_jsonable_python(default))}`"


def format_choices(annotation: Any) -> str:
    annotation = getattr(annotation, "__value__", annotation)
    if typing.get_origin(annotation) is not typing.Literal:
        return ""
    return " Values: " + ", ".join(f"`{json.dumps(value)}`" for value in typing.get_args(annotation)) + "."


def generate_key_sections(
    section_class: type, heading: str, description: str = "", key_prefix: str = "", seen: set[type] | None = None
) -> Iterator[str]:
    """Yield the heading and key table of a TOML section, then those of its subsections.

    Raises:
        ValueError: A key has no description.
    """
    seen = set() if seen is None else seen
    yield from (f"## {heading}", description)
    if section_class in seen and not issubclass(section_class, SettingsSection):
        return
    seen.add(section_class)
    docstrings = read_attribute_docstrings(section_class)
    rows, subsections = [], []
    for name, field in get_fields(section_class).items():
        key = field.alias or name
        key_path = key_prefix + key
        field_description = field.description or docstrings.get(name, "")
        if subsection_class := find_section_class(field.annotation):
            is_array = typing.get_origin(field.annotation) is tuple
            subheading = f"`[[{key_path}]]`" if is_array else f"`[{key_path}]`"
            subsections.append((subsection_class, subheading, " ".join(field_description.split()), f"{key_path}."))
        elif field_description:
            rows.append((f"`{key}`", format_default(field), field_description + format_choices(field.annotation)))
        else:
            raise ValueError(f"{section_class.__name__}.{name} has no description or attribute docstring.")
    yield format_table(("Key", "Default", "Description"), rows)
    for subsection in subsections:
        yield from generate_key_sections(*subsection, seen)


def iterate_commands(command: Any, command_line: str) -> Iterator[tuple[str, Any]]:
    """Yield each leaf command with the words that invoke it."""
    subcommands = getattr(command, "commands", {})
    if not subcommands:
        yield command_line, command
    for name, subcommand in subcommands.items():
        yield from iterate_commands(subcommand, f"{command_line} {name}")


def list_commands() -> dict[str, Any]:
    return {
        **dict(iterate_commands(typer.main.get_command(daemon_app), "fundusd")),
        **dict(iterate_commands(typer.main.get_command(training_app), "fundus-train")),
    }


def format_parameter(parameter: Any) -> tuple[str, str, str]:
    value_name = parameter.metavar or parameter.name.upper()
    is_flag = getattr(parameter, "is_flag", False)
    if parameter.param_type_name == "argument":
        usage = value_name.removesuffix("...") + "..." * (parameter.nargs == -1)
    else:
        usage = " / ".join([*parameter.opts, *parameter.secondary_opts])
        usage += "" if is_flag else f" {parameter.metavar or 'VALUE'}{'...' * parameter.multiple}"
    default = parameter.default
    if parameter.required:
        default_text = "required"
    elif isinstance(default, Path) and default.is_absolute():  # The path would differ between checkouts.
        default_text = f"the installed `{default.name}`"
    else:
        default_text = "" if is_flag or default in (None, "") else f"`{default}`"
    return f"`{usage}`", default_text, parameter.help or ""


def generate_commands() -> Iterator[str]:
    for command_line, command in list_commands().items():
        yield from (f"## `{command_line}`", inspect.cleandoc(command.help))
        yield format_table(("Parameter", "Default", "Description"), map(format_parameter, command.params))


def format_column_type(column: Column[Any]) -> str:
    if enum_names := getattr(column.type, "enums", None):
        type_text = ", ".join(f"`{name}`" for name in enum_names)
    elif column.foreign_keys:
        type_text = ", ".join(f"→ `{foreign_key.column.table.name}`" for foreign_key in column.foreign_keys)
    else:
        type_text = str(column.type).lower()
    return type_text + ", nullable" * bool(column.nullable)


def generate_schema() -> Iterator[str]:
    for module in (screening, batch, review, reporting, alerts, auth):
        for model in vars(module).values():
            if isinstance(model, type) and issubclass(model, Base) and model.__module__ == module.__name__:
                docstrings = read_attribute_docstrings(model)
                yield f"### `{model.__tablename__}`"
                yield " ".join(f"Model `{module.__name__}.{model.__name__}`. {model.__doc__ or ''}".split())
                rows = [
                    (f"`{column.name}`", format_column_type(column), docstrings.get(name, ""))
                    for name, column in model.__mapper__.columns.items()
                    if not column.primary_key
                ]
                yield format_table(("Column", "Type", "Notes"), rows)


GENERATORS: dict[str, Callable[[], Iterable[str]]] = {
    "reference/settings.md": lambda: generate_key_sections(Settings, "Top-level keys"),
    "reference/recipes.md": lambda: generate_key_sections(Recipe, "Top-level keys"),
    "reference/classifier-recipes.md": lambda: generate_key_sections(ClassifierRecipe, "Keys"),
    "reference/commands.md": generate_commands,
    "reference/schema.md": generate_schema,
}


def render_page(page_name: str) -> str:
    """Return the page's handwritten text, followed by its generated text."""
    handwritten_text, _ = (DOCS_DIRECTORY / page_name).read_text().split(GENERATED_MARKER)
    return handwritten_text + "\n\n".join(filter(None, [GENERATED_MARKER, *GENERATORS[page_name]()])) + "\n"


def write_pages() -> None:
    for page_name in GENERATORS:
        (DOCS_DIRECTORY / page_name).write_text(render_page(page_name))


if __name__ == "__main__":
    write_pages()
