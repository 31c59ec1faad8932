import pytest

from tests.support.development import Shop


@pytest.fixture
def shop(mount):
    """Its table `item` has the row 'apple', and the savepoint `first` has that."""
    mount.run("db", "create", "shop")
    shop = Shop(mount)
    shop.sql("create table item (name text primary key); insert into item values ('apple')")
    mount.run("savepoint", "first")
    return shop
