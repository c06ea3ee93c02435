"""The record of every paid call, in SQLite. docs/journal.md describes the format."""

import json
import shutil
import sqlite3
import tempfile
import threading
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from dspy_hbbops.core.errors import JournalError
from dspy_hbbops.core.job_key import JobKey
from dspy_hbbops.core.outcome import Failure, Outcome, Usage

FORMAT_VERSION = 2
READABLE_FORMAT_VERSIONS = (1, FORMAT_VERSION)
APPLICATION_ID = int.from_bytes(b"HbBo")
FILE_NAME = "journal.sqlite"
LOCK_FILE_NAME = "journal.lock"
METADATA_TABLE = "facts"
CALLS_TABLE = "calls"
TABLES = (METADATA_TABLE, CALLS_TABLE)
COLUMNS = "id INTEGER PRIMARY KEY, key TEXT UNIQUE NOT NULL, value TEXT NOT NULL, crc INTEGER NOT NULL"
PRIVATE_DIRECTORY_MODE = 0o700
PRIVATE_FILE_MODE = 0o600
# How long a commit waits for a reader in another process, and a reader for a commit.
BUSY_TIMEOUT_SECONDS = 60.0
# Every commit survives a kill. Waiting for the disk takes up to 20 ms, so commits do that at most this often.
SYNC_INTERVAL_SECONDS = 0.5
# Byte 18 of a SQLite file is 2 in WAL mode.
WAL_HEADER_OFFSET = 18
# Removes the rollback file, and syncs the earlier commits by making one more.
CLOSING_SCRIPT = f"PRAGMA journal_mode = DELETE; PRAGMA synchronous = NORMAL; PRAGMA application_id = {APPLICATION_ID};"

# An SQL statement and its parameters.
Statement = tuple[str, tuple[Any, ...]]


class Journal:
    """Holds `metadata`, the decisions that a resumed run must keep, and `calls`, the outcomes in order of arrival.

    Args:
        directory: The run directory. With None, nothing is stored on disk.
        read_only: Read a snapshot, also of a run in progress, and create, lock and change nothing on disk.
        reads_calls: With False, `calls` stays empty and unchecked, which is faster for a reader of `metadata`.

    Raises:
        JournalError: The journal is in use, damaged, of a later format, or missing although `read_only` is set.
    """

    def __init__(self, directory: str | Path | None, read_only: bool = False, reads_calls: bool = True) -> None:
        self.directory = None if directory is None else Path(directory).expanduser().absolute()
        self.metadata: dict[str, Any] = {}
        self.calls: dict[JobKey, Outcome] = {}
        self.format_version = FORMAT_VERSION
        self._is_read_only = read_only
        self._reads_calls = reads_calls
        self._commit_lock = threading.Lock()
        self._pending_statements: list[Statement] = []
        self._database: sqlite3.Connection | None = None
        self._directory_lock: filelock.BaseFileLock | None = None
        self._is_configured_for_writing = False
        self._sync_time = time.monotonic()
        if self.directory is None:
            return
        try:
            with self._translate_errors():
                if read_only:
                    self._read_snapshot(self.directory / FILE_NAME)
                else:
                    self._open_database(self.directory)
        except BaseException:
            self.close()
            raise

    def clear_metadata(self) -> None:
        self._delete_rows(METADATA_TABLE, list(self.metadata))
        self.metadata.clear()

    def set_metadata(self, name: str, value: Any) -> None:
        if self.directory is not None:
            text = json.dumps(value)
            # Skipping an unchanged row leaves a reopened journal as it was.
            if name not in self.metadata or json.dumps(self.metadata[name]) != text:
                self._stage_row(METADATA_TABLE, name, text)
                self.commit()
        self.metadata[name] = value

    def add_call(self, key: JobKey, outcome: Outcome) -> None:
        self.stage_call(key, outcome)
        self.commit()

    def stage_call(self, key: JobKey, outcome: Outcome) -> None:
        """Add a call in memory. The next `commit` stores it, in one transaction with those of other threads."""
        if self.directory is not None:
            text = json.dumps([outcome.score, outcome.failure, outcome.usage, outcome.detail])
            self._stage_row(CALLS_TABLE, key.encode(), text)
        self.calls[key] = outcome

    def delete_calls(self, keys: Iterable[JobKey]) -> None:
        keys = list(keys)
        self._delete_rows(CALLS_TABLE, [key.encode() for key in keys])
        for key in keys:
            del self.calls[key]

    def commit(self) -> None:
        """Return when everything that was staged is in the file."""
        if not self._pending_statements:
            return
        with self._commit_lock, self._translate_errors():
            statements = self._pending_statements.copy()
            if statements and self._database is not None:
                self._execute_transaction(self._database, statements)
            del self._pending_statements[: len(statements)]

    def close(self) -> None:
        with suppress(JournalError):
            self.commit()
        with self._commit_lock:
            if self._database is not None:
                if self._is_configured_for_writing:
                    with suppress(sqlite3.Error):
                        self._database.executescript(CLOSING_SCRIPT)
                self._database.close()
                self._database = None
            if self._directory_lock is not None:
                self._directory_lock.release()

    def _open_database(self, directory: Path) -> None:
        # An existing directory is the user's and keeps its mode, so the files are private too.
        directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        self._directory_lock = filelock.FileLock(
            directory / LOCK_FILE_NAME, timeout=0, mode=PRIVATE_FILE_MODE, thread_local=False
        )
        self._directory_lock.acquire()
        path = directory / FILE_NAME
        with suppress(FileExistsError):
            path.touch(PRIVATE_FILE_MODE, exist_ok=False)
        self._database = sqlite3.connect(path, BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False)
        if _get_table_names(self._database):
            self._read_tables(self._database)
            return
        schema = [f"PRAGMA application_id = {APPLICATION_ID}", f"PRAGMA user_version = {FORMAT_VERSION}"]
        schema += [f"CREATE TABLE {table} ({COLUMNS})" for table in TABLES]
        self._execute_transaction(self._database, [(statement, ()) for statement in schema])

    def _read_snapshot(self, path: Path) -> None:
        with closing(sqlite3.connect(":memory:")) as snapshot:
            if path.is_file():
                _copy_database(path, snapshot)
            if not _get_table_names(snapshot):
                raise JournalError(f"Found no journal in {self.directory}. Pass the run_dir of an earlier run.")
            self._read_tables(snapshot)

    def _read_tables(self, database: sqlite3.Connection) -> None:
        if _fetch_value(database, "PRAGMA application_id") != APPLICATION_ID:
            raise sqlite3.DatabaseError("it is not a dspy-hbbops journal")
        self.format_version = _fetch_value(database, "PRAGMA user_version")
        if self.format_version not in READABLE_FORMAT_VERSIONS:
            raise JournalError(
                f"The journal in {self.directory} has format version {self.format_version}, and this release reads "
                f"versions up to {FORMAT_VERSION}. Upgrade dspy-hbbops."
            )
        if not _get_table_names(database).issuperset(TABLES):
            raise sqlite3.DatabaseError("a table is missing")
        if self._reads_calls and (integrity := _fetch_value(database, "PRAGMA integrity_check(1)")) != "ok":
            raise sqlite3.DatabaseError(integrity)
        self.metadata = dict(_read_rows(database, METADATA_TABLE))
        if not self._reads_calls:
            return
        self.calls = {
            JobKey.decode(key): Outcome(score, failure and Failure(*failure), Usage(*usage), detail)
            for key, (score, failure, usage, detail) in _read_rows(database, CALLS_TABLE)
        }

    def _stage_row(self, table: str, key: str, text: str) -> None:
        query = f"INSERT OR REPLACE INTO {table} (key, value, crc) VALUES (?, ?, ?)"
        self._stage_statement(query, key, text, zlib.crc32(f"{key}\n{text}".encode()))

    def _delete_rows(self, table: str, keys: list[str]) -> None:
        if self.directory is not None and keys:
            query = f"DELETE FROM {table} WHERE key IN (SELECT value FROM json_each(?))"
            self._stage_statement(query, json.dumps(keys))
            self.commit()

    def _stage_statement(self, query: str, *parameters: Any) -> None:
        if self._is_read_only:
            raise JournalError(f"Cannot write the journal in {self.directory}: it was opened with read_only=True.")
        self._pending_statements.append((query, parameters))

    def _execute_transaction(self, database: sqlite3.Connection, statements: list[Statement]) -> None:
        if not self._is_configured_for_writing:
            # WAL mode needs shared memory, which network file systems lack. PERSIST is the fastest rollback mode.
            database.executescript("PRAGMA journal_mode = PERSIST; PRAGMA synchronous = OFF;")
            self._is_configured_for_writing = True
        is_sync_due = time.monotonic() - self._sync_time >= SYNC_INTERVAL_SECONDS
        if is_sync_due:
            database.execute("PRAGMA synchronous = NORMAL")
        with database:
            database.execute("BEGIN IMMEDIATE")
            if self.format_version != FORMAT_VERSION:
                # Format 2 only adds kinds of rows, so the version number is the whole upgrade.
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            for query, parameters in statements:
                database.execute(query, parameters)
        self.format_version = FORMAT_VERSION
        if is_sync_due:
            database.execute("PRAGMA synchronous = OFF")
            self._sync_time = time.monotonic()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except filelock.Timeout:
            raise JournalError(
                f"Another run is using {self.directory}. Wait for it, or choose another run_dir."
            ) from None
        except (sqlite3.OperationalError, OSError) as error:
            if self._is_read_only:
                raise JournalError(f"Cannot read the journal in {self.directory}: {error}.") from error
            raise JournalError(
                f"Cannot write the journal in {self.directory}: {error}. If the disk is full, free some space; "
                "everything written so far is kept."
            ) from error
        except sqlite3.DatabaseError as error:
            raise JournalError(
                f"The journal in {self.directory} is damaged ({error}) and was left as it is. "
                "Restore it from a copy, or choose another run_dir."
            ) from error


def _copy_database(path: Path, destination: sqlite3.Connection) -> None:
    """Copy the committed content of the database at `path`, and change no file beside it."""
    with path.open("rb") as file:
        file.seek(WAL_HEADER_OFFSET)
        is_wal_mode = file.read(1) == b"\x02"
    if not is_wal_mode:
        uri = f"{path.as_uri()}?mode=ro"
        with (
            suppress(sqlite3.OperationalError),
            closing(sqlite3.connect(uri, BUSY_TIMEOUT_SECONDS, uri=True)) as source,
        ):
            source.backup(destination)
            return
    # Reading format 1's WAL mode, or rolling back the commit of a killed process, needs write access.
    with tempfile.TemporaryDirectory() as temporary_directory:
        for suffix in ("", "-wal", "-journal"):
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{path}{suffix}", Path(temporary_directory, path.name + suffix))
        with closing(sqlite3.connect(Path(temporary_directory, path.name))) as source:
            source.backup(destination)


def _fetch_value(database: sqlite3.Connection, query: str) -> Any:
    return database.execute(query).fetchone()[0]


def _get_table_names(database: sqlite3.Connection) -> set[str]:
    return {name for (name,) in database.execute("SELECT name FROM sqlite_master")}


def _read_rows(database: sqlite3.Connection, table: str) -> Iterator[tuple[str, Any]]:
    query = f"SELECT CAST(key AS BLOB), CAST(value AS BLOB), crc FROM {table} ORDER BY id"
    keys = []
    values = []
    for key, value, checksum in database.execute(query):
        keys.append(key.decode(errors="replace"))
        values.append(value)
        if checksum != zlib.crc32(key + b"\n" + value):
            raise sqlite3.DatabaseError(f"the checksum of {keys[-1]!r} is wrong")
    # Parsing one array is several times faster than parsing each value.
    return zip(keys, json.loads(b"[" + b",".join(values) + b"]"), strict=True)
