"""Runs batches in subprocesses, and kills them with SIGKILL at random times."""

import multiprocessing
import os
import signal
from collections import Counter
from pathlib import Path

from sqlalchemy import select

from daemon.batch.runner import BatchRunner
from daemon.compute import fork_server
from daemon.context import open_site_exclusively
from storage.models.screening import Event
from tests.support.fake_pipeline import create_fake_pipeline

# A fork server that has done the imports starts each subprocess in a fraction of a second.
PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PRELOADED_MODULES = [*fork_server.PRELOADED_MODULES, __name__, "daemon.pacs.dimse_client", "psycopg", "alembic.command"]
PROCESS_CONTEXT.set_forkserver_preload(PRELOADED_MODULES)


class CrashOnUnpickle:
    """Terminates the process that unpickles it, as a decoder's segmentation fault would."""

    def __reduce__(self):
        return os._exit, (1,)


def _run_batch(settings):
    with open_site_exclusively(settings) as context:
        assert BatchRunner(context, create_pipeline=create_fake_pipeline).run().errors == []


def _read_cpu_seconds(process):
    try:
        stat_fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return 0
    user_ticks, system_ticks = map(int, stat_fields[11:13])
    return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


def run_batch_subprocess(harness, cpu_limit_seconds=float("inf")):
    """Run a batch in a new process, and kill it at `cpu_limit_seconds`. CPU time is independent of the machine's load.

    Returns:
        Whether it was killed, and the CPU seconds that it used.
    """
    process = PROCESS_CONTEXT.Process(target=_run_batch, args=(harness.settings,))
    process.start()
    cpu_seconds = 0
    while process.is_alive() and (cpu_seconds := max(cpu_seconds, _read_cpu_seconds(process))) < cpu_limit_seconds:
        process.join(0.01)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode == -signal.SIGKILL, cpu_seconds


def kill_repeatedly(harness, rng, max_cpu_seconds, max_kill_count):
    """Start and kill batches until one finishes or `max_kill_count` is reached.

    Returns:
        The number of kills, by the last photograph event before each.
    """
    kill_counts = Counter()
    last_action = select(Event.action).where(Event.photograph_id.is_not(None)).order_by(Event.id.desc()).limit(1)
    while kill_counts.total() < max_kill_count:
        was_killed, _ = run_batch_subprocess(harness, rng.uniform(0.2, 1) * max_cpu_seconds)
        if not was_killed:
            break
        with harness.database.open_read_session() as session:
            kill_counts[(session.scalar(last_action) or "none").split()[0]] += 1
    return kill_counts
