"""`save` treats special files, permissions and owners as ``open(path, "wb")`` does."""

import contextlib
import errno
import os
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fasttrees
from fasttrees.utils.atomic_write import open_atomic
from tests.helpers import REPOSITORY_ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="requires POSIX files")

UNPRIVILEGED_ID = 65534


@pytest.fixture(scope="module")
def model():
    return fasttrees.load(REPOSITORY_ROOT / "tests" / "saved" / "version-1-tree.fasttrees")


@pytest.fixture
def expected_content(model, tmp_path):
    model.save(tmp_path / "expected")
    return (tmp_path / "expected").read_bytes()


@pytest.fixture
def existing_path():
    """A file in a directory that every user can write to, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o777)
        path = Path(directory) / "model"
        path.write_bytes(b"existing")
        yield path


@contextlib.contextmanager
def drop_privileges():
    """Run the block as an ordinary user, because the superuser ignores permissions."""
    user_id = os.geteuid()
    os.seteuid(user_id or UNPRIVILEGED_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)


def require_superuser():
    if os.geteuid() != 0:
        pytest.skip("only the superuser can create another user's file")


def test_save_writes_into_a_fifo(model, expected_content, tmp_path):
    path = tmp_path / "fifo"
    os.mkfifo(path)
    # The open descriptors keep the reader from blocking forever if save replaces the FIFO.
    descriptor = os.open(path, os.O_RDWR)
    with path.open("rb") as reader, ThreadPoolExecutor(1) as pool:
        content = pool.submit(reader.read)
        try:
            model.save(path)
        finally:
            os.close(descriptor)
        assert content.result() == expected_content
    assert path.is_fifo()


def test_save_writes_into_a_device(model, tmp_path):
    path = tmp_path / "null"
    try:
        os.mknod(path, stat.S_IFCHR | 0o666, os.stat(os.devnull).st_rdev)
        path.write_bytes(b"")
    except PermissionError:
        pytest.skip("this user or file system cannot have a device node")
    model.save(path)
    assert path.is_char_device()
    assert os.listdir(tmp_path) == ["null"]


def test_save_writes_into_an_unlinked_file(model, expected_content, tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        model.save(f"/dev/fd/{file.fileno()}")
        file.seek(0)
        assert file.read() == expected_content


def test_save_refuses_a_read_only_file(model, existing_path):
    existing_path.chmod(0o444)
    with drop_privileges(), pytest.raises(PermissionError) as raised:
        model.save(existing_path)
    assert raised.value.filename == str(existing_path)
    assert existing_path.read_bytes() == b"existing"


def test_save_overwrites_a_file_in_a_read_only_directory(model, expected_content, existing_path):
    existing_path.chmod(0o666)
    existing_path.parent.chmod(0o555)
    with drop_privileges():
        model.save(existing_path)
        with pytest.raises(PermissionError, match=r"/new'$"):
            model.save(existing_path.with_name("new"))
    assert existing_path.read_bytes() == expected_content


def test_superuser_preserves_the_owner_and_replaces_atomically(model, existing_path):
    require_superuser()
    os.chown(existing_path, UNPRIVILEGED_ID, UNPRIVILEGED_ID)
    existing_path.chmod(0o640)
    with existing_path.open("rb") as reader:
        model.save(existing_path)
        assert reader.read() == b"existing"
    status = existing_path.stat()
    assert (status.st_uid, status.st_gid) == (UNPRIVILEGED_ID, UNPRIVILEGED_ID)
    assert stat.S_IMODE(status.st_mode) == 0o640


def test_ordinary_user_preserves_the_owner(model, expected_content, existing_path):
    require_superuser()
    existing_path.chmod(0o666)
    with drop_privileges():
        model.save(existing_path)
    assert existing_path.stat().st_uid == 0
    assert existing_path.read_bytes() == expected_content
    assert os.listdir(existing_path.parent) == ["model"]


@pytest.mark.parametrize("name", ["missing/model", "missing/", "model/model", ".", "x" * 300])
def test_save_raises_the_same_error_as_open(model, existing_path, name):
    path = f"{existing_path.parent}/{name}"
    with pytest.raises(OSError, match="Errno") as expected, open(path, "wb"):
        pass
    with pytest.raises(expected.type) as raised:
        model.save(path)
    assert str(raised.value) == str(expected.value)
    assert os.listdir(existing_path.parent) == ["model"]


def test_save_follows_a_symbolic_link(model, expected_content, existing_path):
    link_path = existing_path.with_name("link")
    link_path.symlink_to(existing_path)
    model.save(link_path)
    assert link_path.is_symlink()
    assert existing_path.read_bytes() == expected_content


def test_mount_point_is_overwritten_without_a_rename(existing_path, monkeypatch):
    def raise_busy(source, target):
        raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))

    monkeypatch.setattr(Path, "replace", raise_busy)
    with open_atomic(existing_path) as file:
        file.write(b"new")
    assert [path.read_bytes() for path in existing_path.parent.iterdir()] == [b"new"]
