"""Adds from many tasks, and handles the messages with an async reader."""

import asyncio

import kvlog


async def send(message: kvlog.Message[str]) -> None:
    await asyncio.sleep(0.01)  # a call to another service
    print("sent", message.value)


async def main() -> None:
    async with kvlog.aio.LogManager("data") as manager:
        mail = await manager.open_log("mail", partitions=4, codec=kvlog.TextCodec())
        marker = kvlog.ReadMarker.from_identifier_or_start("mailer")
        mailer = await mail.register_reader(marker, send, concurrency=4)

        await asyncio.gather(*(mail.add(f"letter {n}", key=f"user-{n}") for n in range(8)))
        await mailer.wait_until_caught_up(timeout=10)


asyncio.run(main())
