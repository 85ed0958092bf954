"""Writes the rows of a SQL query to a JSON Lines file, as they arrive."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from regraft.config.types import Query
from regraft.data.readers import cell_text
from regraft.errors import InputError, TransientError, first_line

if TYPE_CHECKING:
    from sqlalchemy import Connection, CursorResult


def run_query(query: Query, out: Path, key: str) -> None:
    """The transaction is never committed. `key` is for messages."""
    from sqlalchemy.exc import DBAPIError, SQLAlchemyError  # imported late, since most configs have no query

    # The text goes to the database as it is, so neither a colon nor a percent sign is taken for a parameter.
    with _connect(query.url, key).execution_options(stream_results=True, no_parameters=True) as connection:
        try:
            _write(connection.exec_driver_sql(query.sql), out, key)
        except SQLAlchemyError as error:
            if isinstance(error, DBAPIError) and error.connection_invalidated:
                raise TransientError(f"{key}: the database went away: {first_line(error)}. Run again.") from None
            raise InputError(f"{key}: the query fails: {first_line(error)}. Write one SELECT statement.") from None


def _connect(url: str, key: str) -> Connection:
    import sqlalchemy

    try:
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    except ImportError as error:
        raise InputError(f"{key}: {url} needs the driver {error.name}. Install it, or name another.") from None
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise InputError(f"{key}: SQLAlchemy cannot use this url. Write it as postgresql://host/database.") from None
    file = engine.url.database or ""
    if engine.name == "sqlite" and not (file.startswith("file:") or Path(file).is_file()):  # It would be created.
        raise InputError(f"{key}: the database {file} does not exist. Check the path.")
    try:
        return engine.connect()
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise TransientError(
            f"{key}: cannot connect to {url}: {first_line(error)}. Check the server and the login."
        ) from None


def _write(result: CursorResult[*tuple[object, ...]], out: Path, key: str) -> None:
    columns = list(result.keys())
    if repeated := [name for name in columns if columns.count(name) > 1]:
        raise InputError(f"{key}: the query has the column '{repeated[0]}' twice. Rename one with AS.")
    with out.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(dict(zip(columns, row, strict=True)), default=cell_text) + "\n" for row in result)
