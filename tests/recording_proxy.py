"""An HTTPS proxy that holds the coordinator's key, and so can write down all that a site sends."""

import asyncio
import ssl
import sys
from pathlib import Path

host, port, folder, records = sys.argv[1:]
as_server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
as_server.load_cert_chain(f"{folder}/server.crt", f"{folder}/server.key")
as_client = ssl.create_default_context(cafile=f"{folder}/ca.crt")


async def copy(reader, writer, record=None):
    try:
        while data := await reader.read(1 << 16):
            if record:
                with record.open("ab") as file:
                    file.write(data)
            writer.write(data)
            await writer.drain()
    finally:
        writer.close()


async def relay(reader, writer):
    try:
        target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode().split(":")
        far_reader, far_writer = await asyncio.open_connection(*target, ssl=as_client)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await writer.start_tls(as_server)
        record = Path(records) / str(writer.get_extra_info("peername")[1])
        await asyncio.gather(copy(reader, far_writer, record), copy(far_reader, writer))
    except (OSError, EOFError):
        writer.close()


async def main():
    server = await asyncio.start_server(relay, host, port)
    print("ready", flush=True)
    await server.serve_forever()


asyncio.run(main())
