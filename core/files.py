"""Atomic, durable writes of single files and of sets of files."""

import errno
import os
import secrets
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from .errors import InputError

DEFAULT_FILE_MODE = 0o666
OWNER_ONLY_FILE_MODE = 0o600
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def sync_descriptor(descriptor: int) -> None:
    """Flush the open file or directory `descriptor` to permanent storage."""
    if sys.platform == "darwin":
        import fcntl

        # On macOS, fsync leaves data in the drive's cache. Network volumes support only fsync.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):
                raise
    os.fsync(descriptor)


def sync_directory(directory: Path) -> None:
    """Make the creation and renaming of files in `directory` durable."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync_descriptor(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def open_atomic_writer(path: Path, mode: int = DEFAULT_FILE_MODE) -> Iterator[BinaryIO]:
    """Yield a temporary file with permissions `mode`, which replaces `path` after it is synced.

    If the block raises an exception, `path` is unchanged.
    """
    with _make_temporary_path(path) as temporary_path:
        with _create_synced_file(temporary_path, mode) as file:
            yield file
        temporary_path.replace(path)


def write_file_atomically(path: Path, data: bytes, mode: int = DEFAULT_FILE_MODE) -> None:
    """Replace `path` atomically with a file that has the content `data` and permissions `mode`."""
    with open_atomic_writer(path, mode) as file:
        file.write(data)


@contextmanager
def stage_files(
    directory: Path, files: Mapping[str, bytes | None], private_names: Collection[str] = ()
) -> Iterator[None]:
    """Write temporary files on entry, and rename them to their final names if the block succeeds.

    Args:
        directory: The destination, which is created if needed.
        files: Maps each file name to its content, or to None to delete that file on success.
        private_names: The names of the files that only their owner may read.
    """
    with ExitStack() as stack:
        temporary_paths: dict[Path, Path | None] = {}
        for name, data in files.items():
            path = directory / name
            if data is None:
                temporary_paths[path] = None
                continue
            temporary_path = stack.enter_context(_make_temporary_path(path))
            temporary_paths[path] = temporary_path
            mode = OWNER_ONLY_FILE_MODE if name in private_names else DEFAULT_FILE_MODE
            with _create_synced_file(temporary_path, mode) as file:
                file.write(data)
        yield
        try:
            _commit_files(temporary_paths)
        except KeyboardInterrupt, SystemExit:
            # Replaced files cannot be restored, so complete the set before exiting.
            _commit_files(temporary_paths)
            raise


def _commit_files(temporary_paths: Mapping[Path, Path | None]) -> None:
    """Replace each key of `temporary_paths` with its value, or delete it if that is None.

    This is idempotent, so it can be repeated after an interruption.
    """
    for path, temporary_path in temporary_paths.items():
        if temporary_path is None:
            path.unlink(missing_ok=True)
        elif temporary_path.exists():
            temporary_path.replace(path)


def write_files_atomically(
    directory: Path, files: Mapping[str, bytes | None], private_names: Collection[str] = ()
) -> None:
    """Write all of `files` to `directory`, or none if a write fails.

    `files` maps names to contents, and None deletes a file. Only their owner may read the files
    in `private_names`.
    """
    with stage_files(directory, files, private_names):
        pass


@contextmanager
def _make_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused hidden path in the directory of `path`, and delete that file on exit.

    An OSError about the temporary file is re-raised with `path` as its file name.
    """
    if path.is_dir():
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        yield temporary_path
    except OSError as error:
        is_failed_write = error.errno in DISK_FULL_ERRNOS and error.filename is None
        if is_failed_write or str(error.filename) == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _create_synced_file(path: Path, mode: int) -> Iterator[BinaryIO]:
    """Yield a new file at `path` with permissions `mode`, and sync it if the block succeeds."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        yield file
        file.flush()
        sync_descriptor(file.fileno())


def require_writable(output_directory: Path) -> None:
    """Raise InputError unless `output_directory`, or its nearest existing ancestor, is writable.

    Call this before a run, so that the result is not lost afterwards.
    """
    candidates = (output_directory, *output_directory.absolute().parents)
    existing_directory = next(directory for directory in candidates if directory.exists())
    try:
        tempfile.TemporaryFile(dir=existing_directory).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to {output_directory}: {error.strerror}. Change `out`."
        ) from None
