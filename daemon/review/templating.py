"""Renders the Jinja templates."""

import zlib
from functools import partial
from pathlib import Path

from fastapi import Request, Response
from fastapi.templating import Jinja2Templates
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from daemon.review import formatting, reading_policy
from daemon.review.auth.cookies import compute_csrf_token, get_or_create_cookie_secret
from daemon.review.context import ReviewContext
from storage.domain.dicom_entities import Eye
from storage.domain.grading_scales import EnglishGrade, OtherDisease
from storage.domain.review import Grade, Outcome, Reading, Role
from storage.domain.triage import SIGHT_THREATENING_URGENCY
from storage.repositories.auth.accounts import MIN_PASSWORD_LENGTH

STATIC_DIRECTORY = Path(__file__).parent / "static"
STATIC_URL = f"/static/{zlib.crc32(b''.join(path.read_bytes() for path in sorted(STATIC_DIRECTORY.iterdir()))):08x}"
"""Includes a checksum of the files, so that browsers can cache them without revalidation."""


def _create_environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_birth_date": formatting.format_birth_date,
        "format_date": formatting.format_date,
        "format_duration": formatting.format_duration,
        "format_findings": formatting.format_findings,
        "format_person_name": formatting.format_person_name,
        "format_reason": formatting.format_reason,
    }
    environment.globals |= {
        "EnglishGrade": EnglishGrade,
        "Eye": Eye,
        "Grade": Grade,
        "OtherDisease": OtherDisease,
        "Outcome": Outcome,
        "Reading": Reading,
        "Role": Role,
        "sight_threatening_urgency": SIGHT_THREATENING_URGENCY,
        "is_model_hidden": reading_policy.is_model_hidden,
        "list_visible_flags": reading_policy.list_visible_flags,
        "static_url": STATIC_URL,
        "min_password_length": MIN_PASSWORD_LENGTH,
    }
    return environment


def _get_request_variables(request: Request) -> dict[str, object]:
    context: ReviewContext = request.app.state.context
    return {
        "user": getattr(request.state, "user", None),
        "csrf_token": compute_csrf_token(get_or_create_cookie_secret(request)),
        "now": context.store.clock(),
        "format_timestamp": partial(formatting.format_timestamp, timezone=context.settings.schedule.timezone),
        "get_review_deadline": context.settings.follow_up_policy.get_review_deadline,
        "review_settings": context.settings.review,
        "idle_minutes": context.settings.review.idle_minutes,
    }


TEMPLATES = Jinja2Templates(env=_create_environment(), context_processors=[_get_request_variables])


def render_page(request: Request, template_name: str, status_code: int = 200, /, **variables: object) -> Response:
    return TEMPLATES.TemplateResponse(request, template_name, variables, status_code)
