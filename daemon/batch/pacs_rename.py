"""Recognises a [[pacs]] section that was renamed. Its photographs would otherwise be screened a second time."""

import logging

from daemon.context import SiteContext
from daemon.errors import PacsRequestError, PacsUnavailableError
from daemon.pacs import PacsClient
from storage.repositories.pacs_names import list_stored_pacs_names, rename_pacs
from storage.repositories.photograph_queries import list_control_instances
from storage.repositories.search_cursors import find_last_search_date

logger = logging.getLogger(__name__)


def follow_pacs_rename(pacs_client: PacsClient, context: SiteContext) -> None:
    """If a PACS that has never been searched holds the photographs of a name that is no longer configured, rename that.

    Raises:
        PacsUnavailableError: The comparison failed, so the PACS must not be searched.
    """
    name = pacs_client.pacs_settings.name
    configured_names = {pacs.name for pacs in context.settings.pacs}
    with context.store.begin_read() as unit:
        if find_last_search_date(unit, name):
            return
        instances_by_old_name = {
            old_name: list_control_instances(unit, old_name)
            for old_name in list_stored_pacs_names(unit)
            if old_name not in configured_names
        }
    for old_name, instances in instances_by_old_name.items():
        try:
            is_renamed = old_name.casefold() == name.casefold() or any(map(pacs_client.has_instance, instances))
        except PacsRequestError as error:
            raise PacsUnavailableError(f'{error} It is not searched until it is compared with "{old_name}".') from error
        if is_renamed:
            logger.info('PACS "%s" is now named "%s".', old_name, name)
            with context.store.begin_write() as unit:
                rename_pacs(unit, old_name, name)
