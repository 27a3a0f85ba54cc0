"""The licence files accompany every copy of a bundle."""

from monai_bundle.manifest import SHIPPED, Bundle


def test_copy_files_with_own_license_files_keeps_them(tmp_path):
    (tmp_path / "source" / "docs").mkdir(parents=True)
    license_paths = ("LICENSE", "docs/data_license.txt")
    for path in license_paths:
        (tmp_path / "source" / path).write_text(f"Site terms in {path}")
    Bundle(tmp_path / "source").copy_files(tmp_path / "copy")
    for path in license_paths:
        assert (tmp_path / "copy" / path).read_text() == f"Site terms in {path}"


def test_copy_files_without_license_files_adds_shipped_ones(tmp_path):
    (tmp_path / "source" / "models").mkdir(parents=True)
    Bundle(tmp_path / "source").copy_files(tmp_path / "copy")
    for path in ("LICENSE", "docs/data_license.txt"):
        assert (tmp_path / "copy" / path).read_bytes() == (SHIPPED / path).read_bytes()
