"""Finds files by their paths: those in a tree, and those that were deleted."""

from pgfs.api.history import History
from pgfs.history.search import path_search
from pgfs.history.search.path_search import Deleted, Matches, PathQuery


def present(history: History, ref: str, query: PathQuery) -> Matches[str]:
    connection = history.connection
    return connection.call(path_search.present(connection.database, history.branch, history.view(ref), query))


def deleted(history: History, query: PathQuery) -> Matches[Deleted]:
    connection = history.connection
    return connection.call(path_search.deleted(connection.database, history.branch, history.view("now"), query))
