"""The columns that flatten `result.json` into one row."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

from daemon.analysis.measurements.definitions import MEASUREMENT_DEFINITIONS, MeasurementDefinition
from daemon.tables.columns import Column, ColumnType, nest_columns
from storage.domain.result_summary import Measurement, PixelPosition, ResultSummary, UnanalysedSummary

type Summary = ResultSummary | UnanalysedSummary

DESCRIPTION_BY_SCORE = {
    "sight_threatening": "severe or proliferative retinopathy, or macular oedema",
    "glaucoma": "glaucoma",
    "macular_degeneration": "age-related macular degeneration",
    "other_disease": "another eye disease",
    "ungradable": "the photograph being ungradable",
}
STATUS_COLUMNS: tuple[Column[Summary], ...] = (
    Column("status", ColumnType.TEXT, "analysed, skipped or failed.", attrgetter("status")),
    Column(
        "message",
        ColumnType.TEXT,
        "Why the photograph was skipped or failed.",
        lambda summary: summary.message if isinstance(summary, UnanalysedSummary) else None,
    ),
    Column("gradable", ColumnType.BOOLEAN, "If false, there is no score or measurement.", attrgetter("gradable")),
    Column("flagged", ColumnType.BOOLEAN, "Whether the photograph needs review.", attrgetter("flagged")),
    Column(
        "reasons",
        ColumnType.TEXT,
        "The reason codes for review, separated by spaces.",
        lambda summary: " ".join(dict.fromkeys(summary.reasons)) or None,
    ),
)


def build_result_columns(measurement_names: Iterable[str] = ()) -> list[Column[Summary]]:
    """Return columns for the status, the scores, each defined measurement, and any other of `measurement_names`."""
    analysed_columns = [*_iterate_score_columns(), *_iterate_landmark_columns()]
    for name in dict.fromkeys([*MEASUREMENT_DEFINITIONS, *measurement_names]):
        analysed_columns += _build_measurement_columns(name)
    analysed_columns += [
        Column("not_measured", ColumnType.TEXT, "The reason for each empty measurement.", _describe_missing_values),
        Column("bundle", ColumnType.TEXT, "The version of the model.", attrgetter("bundle_version")),
    ]
    return [*STATUS_COLUMNS, *nest_columns(analysed_columns, _get_analysed_summary)]


def _get_analysed_summary(summary: Summary) -> ResultSummary | None:
    return summary if isinstance(summary, ResultSummary) else None


def _iterate_score_columns() -> Iterator[Column[ResultSummary]]:
    yield Column(
        "referral_score",
        ColumnType.NUMBER,
        "The probability of moderate or worse retinopathy, or macular oedema.",
        attrgetter("referral_score"),
    )
    yield Column(
        "retinopathy_grade",
        ColumnType.INTEGER,
        "The model's ICDR grade, from 0 to 4.",
        lambda summary: summary.retinopathy.grade if summary.retinopathy else None,
    )
    for name, description in DESCRIPTION_BY_SCORE.items():
        column = Column(f"{name}_score", ColumnType.NUMBER, f"The probability of {description}.", attrgetter(name))
        yield from nest_columns([column], attrgetter("scores"))
    yield Column("uncertainty", ColumnType.NUMBER, "The model's uncertainty, from 0 to 1.", attrgetter("uncertainty"))


def _iterate_landmark_columns() -> Iterator[Column[ResultSummary]]:
    yield Column(
        "eye_in_picture", ColumnType.TEXT, "R or L, by the side of the disc.", attrgetter("predicted_laterality")
    )
    yield Column(
        "macula_in_view", ColumnType.BOOLEAN, "Whether the field contains the macula.", attrgetter("macula_in_view")
    )
    for landmark in ("fovea", "disc"):
        coordinate_columns: list[Column[PixelPosition]] = [
            Column(
                f"{landmark}_{axis}",
                ColumnType.NUMBER,
                f"The {axis} coordinate of the {landmark}'s centre, from the top left pixel.",
                attrgetter(axis),
                "source pixels",
            )
            for axis in "xy"
        ]
        yield from nest_columns(coordinate_columns, attrgetter(landmark))
    yield Column(
        "disc_diameter", ColumnType.NUMBER, "The optic disc's diameter.", attrgetter("disc_diameter"), "source pixels"
    )


def _build_measurement_columns(name: str) -> list[Column[ResultSummary]]:
    definition = MEASUREMENT_DEFINITIONS.get(name) or MeasurementDefinition(f"`measurements.{name}` of result.json.")
    column_type = ColumnType.INTEGER if definition.is_integer else ColumnType.NUMBER
    columns: list[Column[Measurement]] = [
        Column(name, column_type, definition.description, attrgetter("value"), definition.unit)
    ]
    if definition.has_interval:
        for bound in ("low", "high"):
            description = f"The {bound} end of the 90% prediction interval for an expert's {name}."
            columns.append(Column(f"{name}_{bound}", column_type, description, attrgetter(bound), definition.unit))
    return nest_columns(columns, lambda summary: summary.measurements.get(name))


def _describe_missing_values(summary: ResultSummary) -> str | None:
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in summary.missing_measurements.items():
        names_by_reason.setdefault(reason, []).append(name)
    return " ".join(f"{', '.join(names)}: {reason}" for reason, names in names_by_reason.items()) or None
