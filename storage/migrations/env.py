"""Alembic's entry point. `storage.database.revisions.upgrade_schema` supplies the connection."""

from alembic import context

from storage.models.base import Base

context.configure(
    connection=context.config.attributes["connection"], target_metadata=Base.metadata, render_as_batch=True
)
with context.begin_transaction():
    context.run_migrations()
