"""The administration page for accounts and API tokens."""

import hmac
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Request, Response
from fastapi.responses import RedirectResponse
from starlette.datastructures import FormData

from daemon.review.auth.account_service import AccountService
from daemon.review.auth.dependencies import Administrator, Context
from daemon.review.schemas.parameters import ShortText
from daemon.review.templating import render_page
from storage.domain.review import InvalidRequestError, Role
from storage.repositories.auth.accounts import list_accounts
from storage.repositories.auth.api_tokens import list_tokens

router = APIRouter(prefix="/accounts")

_SUBMISSION_KEY = secrets.token_bytes(32)
"""A submission may contain a password, so the digest that appears in a URL is keyed."""
_change_lock = threading.Lock()


async def _read_form(request: Request) -> FormData:
    return await request.form()


@dataclass(frozen=True)
class AccountsPage:
    """The dependency of every route here. It requires the administrator role."""

    user: Administrator
    context: Context
    request: Request
    form: Annotated[FormData, Depends(_read_form)]

    def apply_change(self, change: Callable[[AccountService], str]) -> Response:
        """Call `change`, and redirect to its confirmation. If it is rejected, render the page with the form's values.

        The same form from the same rendering of the page, as after a double click, is applied only once.
        """
        submission = repr(
            (self.request.url.path, self.form.get("nonce") or secrets.token_hex(), self.form.multi_items())
        )
        key = hmac.new(_SUBMISSION_KEY, submission.encode(), "sha256").hexdigest()[:32]
        with _change_lock:
            if self.context.confirmations.find_value(self.request, key) is None:
                try:
                    message = change(AccountService(self.context.store, self.user.actor))
                except InvalidRequestError as error:
                    return self.render_response(str(error), is_error=True)
                self.context.confirmations.store_value(self.request, message, key)
        return RedirectResponse(f"/accounts?key={key}", 303)

    def render_response(self, message: str = "", *, is_error: bool = False) -> Response:
        with self.context.store.begin_read() as unit:
            accounts = list_accounts(unit)
            tokens = list_tokens(unit)
        return render_page(
            self.request,
            "accounts.html",
            422 if is_error else 200,
            accounts=accounts,
            tokens=tokens,
            message=message,
            is_error=is_error,
            nonce=secrets.token_hex(8),
            rejected_action=self.request.url.path.removeprefix("/accounts/") if is_error else "",
            rejected_form=self.form,
        )


Page = Annotated[AccountsPage, Depends()]
NameField = Annotated[ShortText, Form()]
PasswordField = Annotated[str, Form()]
RolesField = Annotated[list[Role], Form(default_factory=list)]


@router.get("")
def show_accounts(page: Page, key: str = "") -> Response:
    return page.render_response(page.context.confirmations.find_value(page.request, key) or "")


@router.post("/add")
def add_account(
    page: Page, name: NameField, full_name: NameField, password: PasswordField, roles: RolesField
) -> Response:
    return page.apply_change(lambda service: service.add_account(name, full_name, roles, password))


@router.post("/name")
def set_full_name(page: Page, name: NameField, full_name: NameField) -> Response:
    return page.apply_change(lambda service: service.set_full_name(name, full_name))


@router.post("/roles")
def set_roles(page: Page, name: NameField, roles: RolesField) -> Response:
    return page.apply_change(lambda service: service.set_roles(name, roles))


@router.post("/password")
def reset_password(page: Page, name: NameField, password: PasswordField) -> Response:
    return page.apply_change(lambda service: service.set_password(name, password))


@router.post("/disable")
def disable_account(page: Page, name: NameField, undo: Annotated[bool, Form()] = False) -> Response:
    return page.apply_change(lambda service: service.set_disabled(name, disabled=not undo))


@router.post("/tokens/add")
def create_token(page: Page, name: NameField) -> Response:
    prefix = "Copy the token now, as after ten minutes it cannot be shown again"
    return page.apply_change(lambda service: f"{prefix}: {service.create_token(name)}")


@router.post("/tokens/revoke")
def revoke_token(page: Page, name: NameField) -> Response:
    return page.apply_change(lambda service: service.revoke_token(name))
