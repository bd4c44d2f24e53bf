"""A shop on PostgreSQL. Its server, user and password come from libpq's PG* variables."""

import asyncio
from typing import Annotated

from fastapi import Body, FastAPI, HTTPException
from sqlalchemy import CheckConstraint
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

import kvlog

engine = create_async_engine("postgresql+asyncpg://", pool_pre_ping=True)
Session = async_sessionmaker(engine)
app = FastAPI()


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "shop_order"
    id: Mapped[str] = mapped_column(primary_key=True)  # the client's, so that it can try again
    cents: Mapped[int] = mapped_column(CheckConstraint("cents >= 0"))


class Invoice(Base):
    __tablename__ = "shop_invoice"
    order: Mapped[str] = mapped_column(primary_key=True)
    cents: Mapped[int]


@app.put("/orders/{id}", status_code=201)
async def put_order(id: str, cents: Annotated[int, Body(embed=True)]):
    order = {"id": id, "cents": cents}
    try:
        async with Session.begin() as session:
            await kvlog.aio.Outbox(session).stage("orders", order, key=id, codec=kvlog.JsonCodec())
            session.add(Order(**order))
    except IntegrityError:  # a repeat or a negative sum, and its message is rolled back too
        raise HTTPException(409) from None


async def bill(message):
    """A message may come again after a crash, and must not make a second invoice."""
    invoice = insert(Invoice).values(order=message.value["id"], cents=message.value["cents"])
    async with Session.begin() as session:
        await session.execute(invoice.on_conflict_do_nothing())


async def create_tables():
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
        await kvlog.aio.Outbox(connection).create_table()
    await engine.dispose()


if __name__ == "__main__":
    asyncio.run(create_tables())
