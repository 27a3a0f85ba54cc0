"""Records a storage commitment report that arrives after its request stopped waiting, even in a later process."""

from contextlib import AbstractContextManager
from functools import partial

from daemon.context import SiteContext
from daemon.pacs.storage_scp import SCP_DISPATCHER, CommitmentReport
from storage.repositories.deliveries import list_unconfirmed_instances, mark_confirmed, record_missing_instance


def accept_late_commitment_reports(context: SiteContext) -> AbstractContextManager[None]:
    return SCP_DISPATCHER.subscribe_to_late_reports(partial(_record_report, context))


def _record_report(context: SiteContext, report: CommitmentReport) -> None:
    """Confirm the committed instances and requeue the failed ones, if they were sent to the reporting PACS."""
    for pacs in context.settings.pacs:
        if pacs.confirm != "commitment" or pacs.calling_ae_title != report.calling_ae_title:
            continue
        source_names = context.settings.list_source_names(pacs)
        with context.store.begin_write() as unit:
            mark_confirmed(unit, list_unconfirmed_instances(unit, source_names, report.committed_uids))
            for outbound in list_unconfirmed_instances(unit, source_names, report.failed_uids - report.committed_uids):
                record_missing_instance(unit, outbound, f"{pacs} accepted an object but did not commit to storing it.")
