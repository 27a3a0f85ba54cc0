import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from monai_bundle.backends import model_cache
from monai_bundle.backends.model_cache import read_cached_model, write_cached_model


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "fundusd" / "models"


def test_read_cached_model_after_write_returns_content_from_private_directory(cache_directory):
    assert read_cached_model("a") is None
    write_cached_model("a", b"model")
    assert read_cached_model("a") == b"model"
    assert [path.name for path in cache_directory.iterdir()] == ["a"]
    assert cache_directory.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("damage", [lambda stored: stored[:-1], lambda stored: b"", lambda stored: stored[:-1] + b"x"])
def test_read_cached_model_with_damaged_file_misses_until_rewritten(cache_directory, damage):
    write_cached_model("a", b"model")
    (cache_directory / "a").write_bytes(damage((cache_directory / "a").read_bytes()))
    assert read_cached_model("a") is None
    write_cached_model("a", b"model")
    assert read_cached_model("a") == b"model"


def test_read_cached_model_with_file_of_another_key_misses(cache_directory):
    write_cached_model("a", b"model")
    (cache_directory / "a").rename(cache_directory / "b")
    assert read_cached_model("b") is None


def test_read_cached_model_in_world_writable_directory_misses(cache_directory):
    write_cached_model("a", b"model")
    cache_directory.chmod(0o777)
    assert read_cached_model("a") is None


def test_write_cached_model_without_writable_home_is_ignored(tmp_path):
    (tmp_path / "fundusd").touch()
    write_cached_model("a", b"model")
    assert read_cached_model("a") is None


def test_write_cached_model_over_size_limit_evicts_least_recently_used(cache_directory, monkeypatch):
    monkeypatch.setattr(model_cache, "MAX_CACHE_BYTES", 2500)
    for modification_time, key in enumerate("ab"):
        write_cached_model(key, bytes(1000))
        os.utime(cache_directory / key, (modification_time, modification_time))
    read_cached_model("a")
    write_cached_model("c", bytes(1000))
    assert sorted(path.name for path in cache_directory.iterdir()) == ["a", "c"]


def test_model_cache_with_concurrent_writers_always_reads_a_whole_model():
    contents = [bytes([index]) * 100_000 for index in range(32)]

    def write_and_read(content):
        write_cached_model("a", content)
        return read_cached_model("a")

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(write_and_read, contents)) <= set(contents)
