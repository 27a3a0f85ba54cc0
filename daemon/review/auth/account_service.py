"""Audited changes to accounts and API tokens, for the administration page and the command line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from storage.domain.review import Actor, AuditAction, InvalidRequestError, Role
from storage.models.auth import Account, ApiToken
from storage.repositories.auth import accounts, api_tokens
from storage.repositories.auth.audit_log import write_audit_entry
from storage.repositories.unit_of_work import DataStore, UnitOfWork


@dataclass(frozen=True)
class AccountService:
    """Each change is committed with its audit entry, and returns a confirmation message.

    A rejected change raises InvalidRequestError.
    """

    store: DataStore
    actor: Actor

    def add_account(self, name: str, full_name: str, roles: Sequence[str], password: str) -> str:
        password_hash = accounts.hash_password(password)
        with self._begin_audited_write(AuditAction.ACCOUNT_CREATED, name=name, roles=_format_roles(roles)) as unit:
            accounts.create_account(unit, name, full_name, roles, password_hash)
        return f"Added {name}."

    def set_roles(self, name: str, roles: Sequence[str]) -> str:
        if name.lower() == self.actor.name and Role.ADMINISTRATOR not in roles:
            raise InvalidRequestError("You would shut yourself out of this page. Ask another administrator.")
        with self._begin_audited_write(AuditAction.ROLES_CHANGED, name=name, roles=_format_roles(roles)) as unit:
            accounts.set_roles(unit, name, roles)
        return f"Changed the roles of {name}."

    def set_full_name(self, name: str, full_name: str) -> str:
        full_name = " ".join(full_name.split())
        with self.store.begin_write() as unit:
            old_name = accounts.set_full_name(unit, name, full_name)
            write_audit_entry(
                unit, self.actor, AuditAction.FULL_NAME_CHANGED, name=name, old_name=old_name, new_name=full_name
            )
        return f"Changed the full name of {name}."

    def set_password(self, name: str, password: str) -> str:
        password_hash = accounts.hash_password(password)
        with self._begin_audited_write(AuditAction.PASSWORD_RESET, name=name) as unit:
            accounts.set_password_hash(unit, name, password_hash)
        return f"Changed the password of {name}."

    def set_disabled(self, name: str, *, disabled: bool) -> str:
        if name.lower() == self.actor.name:
            raise InvalidRequestError("You cannot disable your own account. Ask another administrator.")
        action = AuditAction.ACCOUNT_DISABLED if disabled else AuditAction.ACCOUNT_ENABLED
        with self._begin_audited_write(action, name=name) as unit:
            accounts.set_disabled(unit, name, disabled=disabled)
        return f"{'Disabled' if disabled else 'Enabled'} {name}."

    def create_token(self, name: str) -> str:
        """Create an API token, and return only its secret."""
        with self._begin_audited_write(AuditAction.TOKEN_CREATED, name=name) as unit:
            return api_tokens.create_token(unit, name)

    def revoke_token(self, name: str) -> str:
        with self._begin_audited_write(AuditAction.TOKEN_REVOKED, name=name) as unit:
            api_tokens.revoke_token(unit, name)
        return f"Revoked {name}."

    def list_accounts(self) -> list[Account]:
        with self.store.begin_write() as unit:
            write_audit_entry(unit, self.actor, AuditAction.ACCOUNTS_LISTED)
        with self.store.begin_read() as unit:
            return accounts.list_accounts(unit)

    def list_tokens(self) -> list[ApiToken]:
        with self.store.begin_write() as unit:
            write_audit_entry(unit, self.actor, AuditAction.TOKENS_LISTED)
        with self.store.begin_read() as unit:
            return api_tokens.list_tokens(unit)

    @contextmanager
    def _begin_audited_write(self, action: AuditAction, **parameters: str) -> Iterator[UnitOfWork]:
        with self.store.begin_write() as unit:
            yield unit
            write_audit_entry(unit, self.actor, action, (), **parameters)


def _format_roles(roles: Sequence[str]) -> str:
    return ", ".join(roles) or "nothing"
