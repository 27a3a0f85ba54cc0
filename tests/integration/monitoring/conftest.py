import shutil
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def disk_usage(monkeypatch):
    usage = SimpleNamespace(free=500e9, total=1000e9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    return usage
