"""A file that boolang replaces is replaced whole or not at all."""

import errno
import os

import pytest
from click.testing import CliRunner

from boolang.cli import main
from boolang.common.files import replacing, write_file


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (old := tmp_path / "a.boolc").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    result = CliRunner().invoke(main, ["compile", "-e", "a|b", "-o", str(old)])
    assert result.exit_code == 1 and "No space left" in result.output
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "old"


def test_an_interrupted_write_does_too(tmp_path):
    (old := tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(old) as file:
        file.write("new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "old"


def test_a_link_and_a_mode_are_kept(tmp_path):
    (target := tmp_path / "target").write_text("old")
    target.chmod(0o640)
    (link := tmp_path / "link").symlink_to(target)
    write_file(link, "né\n")
    assert link.is_symlink() and target.read_bytes() == "né\n".encode()
    assert target.stat().st_mode & 0o777 == 0o640
