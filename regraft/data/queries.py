"""Runs a SQL query, and writes its rows to a file."""

import json
import logging
import time
from pathlib import Path

import sqlalchemy
from sqlalchemy import Connection, CursorResult
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from regraft.config.schema.types import Query
from regraft.data.readers import cell_text
from regraft.errors import InputError, TransientError, first_line
from regraft.redaction import may_quote
from regraft.system.silence import in_background, still_working, watched

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (2.0, 10.0)
_SQLITE_BUSY = ("SQLITE_BUSY", "SQLITE_LOCKED")
# Lost connections, deadlocks, no resources, a lock that is not available, cancellations, and ODBC's timeouts.
_SQLSTATE_BUSY = ("08", "40", "53", "55P03", "57", "HYT")
# Lock wait timeout, deadlock, and the statement timeouts of MariaDB and MySQL.
_MYSQL_BUSY = (1205, 1213, 1969, 3024)


class _BusyError(TransientError):
    """The query is good, but the database could not answer it just now."""


def run_query(query: Query, out: Path, key: str) -> None:
    """The transaction is never committed. `key` is for messages."""

    def attempt() -> None:
        with watched(f"The query of {key}"):
            in_background(lambda: _run_once(query, out, key)).result()

    for delay in RETRY_DELAYS_SECONDS:
        try:
            return attempt()
        except _BusyError as error:
            log.warning("%s. It is tried again in %g seconds.", error.cause, delay)
            time.sleep(delay)
    return attempt()


def _run_once(query: Query, out: Path, key: str) -> None:
    # The text goes to the database as it is, so neither a colon nor a percent sign is taken for a parameter.
    with _connect(query.url, key).execution_options(stream_results=True, no_parameters=True) as connection:
        try:
            _write(connection.exec_driver_sql(query.sql), out, key)
        except SQLAlchemyError as error:
            if isinstance(error, DBAPIError) and (error.connection_invalidated or is_busy(error.orig)):
                raise _BusyError(f"{key}: the database is busy or away: {first_line(error)}. Run again.") from None
            cause = first_line(error) if may_quote() else "'regraft check' shows why, since that may quote a cell"
            raise InputError(f"{key}: the query fails: {cause}. Write one SELECT statement.") from None


def is_busy(error: BaseException | None) -> bool:
    """Each driver keeps the database's code in another place."""
    code = error.args[0] if error and error.args else None
    state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or code
    has_state = isinstance(state, str) and len(state) == 5 and state.startswith(_SQLSTATE_BUSY)
    return has_state or code in _MYSQL_BUSY or getattr(error, "sqlite_errorname", "").startswith(_SQLITE_BUSY)


def _connect(url: str, key: str) -> Connection:
    try:
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    except ImportError as error:
        raise InputError(f"{key}: {url} needs the driver {error.name}. Install it, or name another.") from None
    except (ArgumentError, ValueError):
        raise InputError(f"{key}: SQLAlchemy cannot use this url. Write it as postgresql://host/database.") from None
    if "@" in (engine.url.host or ""):  # The driver would print the rest of the password as the host.
        raise InputError(f"{key}: the url has an '@' in its password. Write it as %40.")
    file = engine.url.database or ""
    if engine.name == "sqlite" and not (file.startswith("file:") or Path(file).is_file()):  # It would be created.
        raise InputError(f"{key}: the database {file} does not exist. Check the path.")
    try:
        return engine.connect()
    except SQLAlchemyError as error:
        raise TransientError(
            f"{key}: cannot connect to {url}: {first_line(error)}. Check the server and the login."
        ) from None


def _write(result: CursorResult[*tuple[object, ...]], out: Path, key: str) -> None:
    columns = list(result.keys())
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise InputError(f"{key}: the query has the column '{repeated[0]}' twice. Rename one with AS.")
    with out.open("w", encoding="utf-8") as lines:
        for row in result:
            lines.write(json.dumps(dict(zip(columns, row, strict=True)), default=cell_text) + "\n")
            still_working()
