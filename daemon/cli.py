"""Entry point of the `fundusd` command, and the registration of every subcommand."""

import atexit
import gc
import multiprocessing
import os
import sys

import typer

from daemon.commands import accounts, analyze, batch, bundle, calibrate, export, maintenance, service, status, validate
from daemon.commands.options import handle_global_options
from daemon.errors import EXPECTED_ERRORS
from daemon.logging_config import configure_logging

ERROR_EXIT_CODE = 2

app = typer.Typer(
    help="Screen fundus photographs from a PACS.",
    no_args_is_help=True,
    add_completion=False,
    # Typer's tracebacks include local variables, which may contain patient identifiers.
    pretty_exceptions_enable=False,
)
app.callback()(handle_global_options)
app.command("init")(service.write_settings_template)
app.command("check")(service.check_installation)
app.command("serve")(service.start_service)
app.command("demo")(service.start_demo)
app.command("analyze")(analyze.analyze_paths)
app.command("run-once")(batch.run_single_batch)
app.command("backfill")(batch.backfill_studies)
app.command("fetch")(batch.fetch_study)
app.command("retry")(batch.retry_photographs)
app.command("reprocess")(batch.reprocess_photographs)
app.command("withdraw")(batch.withdraw_results)
app.command("status")(status.print_status)
app.command("summary")(status.print_run_summary)
app.command("validate")(validate.validate_model)
app.command("calibrate")(calibrate.calibrate_threshold)
app.command("export")(export.export_cohort)
app.command("backup")(maintenance.back_up_site)
app.command("restore")(maintenance.restore_site)
app.command("verify")(maintenance.verify_checksums)
app.command("prune")(maintenance.prune_source_files)
app.command("erase")(maintenance.erase_patient_data)
app.command("move-ledger")(maintenance.migrate_database)
app.add_typer(accounts.accounts_app, name="accounts")
app.add_typer(accounts.tokens_app, name="tokens")
app.add_typer(bundle.bundle_app, name="bundle")


def main() -> None:
    configure_logging()
    # Worker processes inherit this. Idle BLAS threads would busy-wait on cores that other workers need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A command that benefits from the fork server calls `start_fork_server`.
    multiprocessing.set_start_method("spawn")
    # Skip the final garbage collection, which scans every library's objects and takes 0.3 s or more.
    atexit.register(gc.freeze)
    try:
        app()
    except (*EXPECTED_ERRORS, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(ERROR_EXIT_CODE)


if __name__ == "__main__":
    main()
