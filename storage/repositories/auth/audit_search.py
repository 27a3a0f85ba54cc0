"""Searches the audit log."""

import re
from datetime import date, datetime, time, timedelta, tzinfo

from sqlalchemy import ColumnElement, or_, select
from sqlalchemy.orm import joinedload

from storage.domain.review import AuditAction
from storage.domain.search import AuditCategory, AuditFilter, normalize_search_text
from storage.models.auth import AuditLogEntry
from storage.models.screening import Case
from storage.repositories.auth.accounts import list_accounts
from storage.repositories.review.search import build_search_condition
from storage.repositories.unit_of_work import UnitOfWork

ACTION_PATTERN_BY_CATEGORY = {
    AuditCategory.VERDICTS: r"^VERDICT_|_ACKNOWLEDGED$",
    AuditCategory.CASES: r"_OPENED$|^PRIOR_|^PHOTOGRAPHS_",
    AuditCategory.EXPORTS: r"_EXPORTED",
    AuditCategory.API: r"^API_",
    AuditCategory.LOGINS: r"^LOG(IN|GED)_|_DENIED$|_REFUSED$",
    AuditCategory.LISTS: r"_VIEWED$|_SEARCHED$",
}
"""Patterns of AuditAction member names. The first match applies, and the default is ADMINISTRATION."""


def search_audit_log(
    unit: UnitOfWork, audit_filter: AuditFilter, timezone: tzinfo, limit: int, before_id: int = 0
) -> list[AuditLogEntry]:
    """Return matching entries, newest first. A `before_id` of 0 starts at the newest entry."""
    conditions: list[ColumnElement[bool]] = []
    if not (audit_filter.patient_term or audit_filter.actor_term):
        # Otherwise, viewing the log would fill its own first page.
        conditions.append(AuditLogEntry.action != AuditAction.AUDIT_LOG_VIEWED.value)
    if audit_filter.patient_term:
        case_ids = select(Case.id).where(build_search_condition(audit_filter.patient_term))
        conditions.append(AuditLogEntry.case_id.in_(case_ids))
    if audit_filter.actor_term:
        conditions.append(AuditLogEntry.actor.in_(_list_actor_names(unit, audit_filter.actor_term)))
    if audit_filter.category:
        conditions.append(_build_category_condition(audit_filter.category))
    if audit_filter.first_date:
        conditions.append(AuditLogEntry.timestamp >= _get_midnight(audit_filter.first_date, timezone))
    if audit_filter.last_date:
        conditions.append(AuditLogEntry.timestamp < _get_midnight(audit_filter.last_date + timedelta(1), timezone))
    if before_id:
        conditions.append(AuditLogEntry.id < before_id)
    statement = select(AuditLogEntry).options(joinedload(AuditLogEntry.case).joinedload(Case.patient))
    return list(unit.session.scalars(statement.where(*conditions).order_by(AuditLogEntry.id.desc()).limit(limit)))


def get_audit_category(action: AuditAction) -> AuditCategory:
    matches = (category for category, pattern in ACTION_PATTERN_BY_CATEGORY.items() if re.search(pattern, action.name))
    return next(matches, AuditCategory.ADMINISTRATION)


def _build_category_condition(category: AuditCategory) -> ColumnElement[bool]:
    actions = (action for action in AuditAction if get_audit_category(action) == category)
    return or_(*(AuditLogEntry.action.like(re.sub(r"\{\w+\}", "%", action.value)) for action in actions))


def _list_actor_names(unit: UnitOfWork, term: str) -> list[str]:
    """Return the one account whose login name is `term`, or else all actors that `term` may denote."""
    accounts = list_accounts(unit)
    name = term.lower()
    if any(account.name == name for account in accounts):
        return [name]
    words = normalize_search_text(term).split()
    account_names = [
        account.name
        for account in accounts
        if words and all(word in normalize_search_text(account.full_name) for word in words)
    ]
    return [name, f"token:{name}", f"console:{name}", *account_names]


def _get_midnight(day: date, timezone: tzinfo) -> datetime:
    return datetime.combine(day, time(), timezone)
