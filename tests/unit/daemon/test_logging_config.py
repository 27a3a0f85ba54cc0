import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import logging, threading
from daemon.logging_config import configure_logging
configure_logging()
name = "ZQX"
logging.getLogger("pydicom").warning("Invalid value %s", name)
try:
    int(name)
except ValueError:
    logging.getLogger("daemon").exception("Two\\nlines")
threading.Thread(target=int, args=[name]).start()
"""


def capture_log(log_format):
    environment = os.environ | {"FUNDUSD_LOG": log_format}
    return subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True).stderr


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_logging_unexpected_exception_omits_its_message(log_format):
    log_text = capture_log(log_format)
    assert log_text.count("ValueError") == 2
    assert "line 8" in log_text
    assert "ZQX" not in log_text


def test_json_logging_multiline_message_is_one_line():
    line, _ = capture_log("json").splitlines()
    record = json.loads(line)
    assert (record["level"], record["message"]) == ("error", "Two\nlines")
