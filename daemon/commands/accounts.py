"""The `fundusd accounts` and `fundusd tokens` commands."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from daemon.commands.options import ConfigOption, get_operator_name, open_configured_site
from daemon.errors import FundusdError

if TYPE_CHECKING:
    from daemon.review.auth.account_service import AccountService

accounts_app = typer.Typer(help="Manage the accounts of the review site.", no_args_is_help=True)
tokens_app = typer.Typer(help="Manage the bearer tokens of the JSON API.", no_args_is_help=True)

UsernameArgument = Annotated[str, typer.Argument(help="Login name of the account.")]
TokenNameArgument = Annotated[str, typer.Argument(help="Name of the API client in the audit log.")]
RolesOption = Annotated[
    list[str], typer.Option("--role", help="reviewer, lead, photographer, administrator or auditor. Repeatable.")
]


@accounts_app.command("add")
def add_account(
    name: UsernameArgument,
    roles: RolesOption,
    config_path: ConfigOption,
    full_name: Annotated[str, typer.Option("--full-name", help="Name to record on verdicts.")] = "",
) -> None:
    """Add a local account. The password is prompted for, or read from standard input."""
    with _open_account_service(config_path) as service:
        typer.echo(service.add_account(name, full_name, roles, _read_new_password()))


@accounts_app.command("password")
def reset_password(name: UsernameArgument, config_path: ConfigOption) -> None:
    """Set a local account's password. This ends its login sessions and clears a lockout."""
    with _open_account_service(config_path) as service:
        typer.echo(service.set_password(name, _read_new_password()))


@accounts_app.command("roles")
def set_roles(name: UsernameArgument, roles: RolesOption, config_path: ConfigOption) -> None:
    """Replace a local account's roles."""
    with _open_account_service(config_path) as service:
        typer.echo(service.set_roles(name, roles))


@accounts_app.command("full-name")
def set_full_name(
    name: UsernameArgument,
    full_name: Annotated[str, typer.Argument(help="Name to record on later verdicts.")],
    config_path: ConfigOption,
) -> None:
    """Correct a local account's full name."""
    with _open_account_service(config_path) as service:
        typer.echo(service.set_full_name(name, full_name))


@accounts_app.command("disable")
def disable_account(
    name: UsernameArgument,
    config_path: ConfigOption,
    should_enable: Annotated[bool, typer.Option("--undo", help="Enable the account instead.")] = False,
) -> None:
    """Disable an account, with immediate effect."""
    with _open_account_service(config_path) as service:
        typer.echo(service.set_disabled(name, disabled=not should_enable))


@accounts_app.command("list")
def list_accounts(config_path: ConfigOption) -> None:
    """List the accounts."""
    with _open_account_service(config_path) as service:
        for account in service.list_accounts():
            account_type = "disabled" if account.disabled else "local" if account.password_hash else "directory"
            typer.echo(f"{account.name:<20} {account_type:<10} {','.join(account.roles):<31} {account.full_name}")


@tokens_app.command("add")
def add_token(name: TokenNameArgument, config_path: ConfigOption) -> None:
    """Create a token and print it. It cannot be displayed again."""
    with _open_account_service(config_path) as service:
        typer.echo(service.create_token(name))


@tokens_app.command("revoke")
def revoke_token(name: TokenNameArgument, config_path: ConfigOption) -> None:
    """Revoke a token, with immediate effect."""
    with _open_account_service(config_path) as service:
        typer.echo(service.revoke_token(name))


@tokens_app.command("list")
def list_tokens(config_path: ConfigOption) -> None:
    """List the names of the tokens."""
    with _open_account_service(config_path) as service:
        for token in service.list_tokens():
            typer.echo(f"{token.name:<20} created {token.created_at:%Y-%m-%d}")


@contextmanager
def _open_account_service(config_path: Path) -> Iterator[AccountService]:
    """Yield a service that acts as the console operator. InvalidRequestError is converted to FundusdError."""
    from daemon.review.auth.account_service import AccountService
    from storage.domain.review import Actor, InvalidRequestError

    with open_configured_site(config_path) as context:
        try:
            yield AccountService(context.store, Actor(f"console:{get_operator_name().lower()}", ""))
        except InvalidRequestError as error:
            raise FundusdError(str(error)) from error


def _read_new_password() -> str:
    """Prompt on a terminal, or else read one line of stdin. An argument would be visible in the process list."""
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, confirmation_prompt=True))
    return sys.stdin.readline().rstrip("\r\n")
