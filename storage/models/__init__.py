"""ORM models. A change to a table needs a migration in `storage/migrations/versions`.

Importing this package registers every table in `Base.metadata`.
"""

from storage.models import alerts, auth, batch, reporting, review, screening

__all__ = ["alerts", "auth", "batch", "reporting", "review", "screening"]
