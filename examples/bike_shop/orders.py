"""The shop's own database. Nothing here knows of Plait."""

import asyncio
from typing import Any

import sqlalchemy as sql
from typing_extensions import TypedDict

ORDERS = sql.Table(
    "orders",
    sql.MetaData(),
    sql.Column("number", sql.String(20), primary_key=True),
    sql.Column("customer", sql.String(128), nullable=False, index=True),
    sql.Column("item", sql.String(200), nullable=False),
    sql.Column("cents", sql.Integer, nullable=False),
    sql.Column("status", sql.String(40), nullable=False),
)


class Order(TypedDict):
    number: str
    customer: str
    item: str
    cents: int
    status: str


class Orders:
    def __init__(self, url: str) -> None:
        self.engine = sql.create_engine(url, pool_pre_ping=True)

    async def find(self, number: str) -> Order | None:
        rows = await self._execute(ORDERS.select().where(ORDERS.c.number == number))
        return rows[0] if rows else None

    async def of_customer(self, customer: str) -> list[Order]:
        theirs = ORDERS.select().where(ORDERS.c.customer == customer)
        return await self._execute(theirs.order_by(ORDERS.c.number.desc()).limit(50))

    async def set_status(self, number: str, status: str) -> None:
        await self._execute(ORDERS.update().where(ORDERS.c.number == number).values(status=status))

    async def _execute(self, statement: sql.Executable) -> list[Any]:
        def in_thread() -> list[Any]:
            with self.engine.begin() as connection:
                result = connection.execute(statement)
                return [dict(row) for row in result.mappings()] if result.returns_rows else []

        return await asyncio.to_thread(in_thread)
