"""A relay on loopback that holds each request back, as a distant server does.

Usage: python -m benchmarks.delaying PORT SECONDS. It prints the port on which it listens.
"""

import asyncio
import contextlib
import sys


async def _relay(client_reader, client_writer):
    server_reader, server_writer = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]), limit=1 << 20)
    answered = True

    async def pump(reader, writer, is_request):
        nonlocal answered
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            while data := await reader.read(1 << 20):
                begins, answered = is_request and answered, not is_request
                if begins:
                    await asyncio.sleep(float(sys.argv[2]))
                writer.write(data)
                await writer.drain()

    await asyncio.gather(pump(client_reader, server_writer, True), pump(server_reader, client_writer, False))


async def _serve():
    server = await asyncio.start_server(_relay, "127.0.0.1", 0, limit=1 << 20, backlog=512)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(_serve())
