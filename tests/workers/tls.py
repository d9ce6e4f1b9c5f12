"""TLS in front of Temporal's development server, which has neither TLS nor sign-in."""

import asyncio
import ssl
import subprocess
from contextlib import asynccontextmanager, suppress

from tests.support.requirements import require
from tests.support.servers import HOST

SERVER_NAME = "temporal.test"
API_KEY = "0a1c2e0i1o2s0t1a2c"
# HTTP/2 compresses headers. Its Huffman codes for these characters are the numbers 0 to 9, in five bits.
_API_KEY_BITS = "".join(f"{'012aceiost'.index(character):05b}" for character in API_KEY)
_PREFACE_BYTES, _HEADERS, _SETTINGS = 24, 1, 4


def make_certificates(folder):
    """Writes `NAME.pem` and `NAME.key` for `ca`, and for a `server` and a `client` that it signs."""
    for name in "ca", "server", "client":
        command = f"req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={name}"
        command += f" -keyout {name}.key -out {name}.pem"
        if name != "ca":
            command += " -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
            command += f" -addext subjectAltName=DNS:{SERVER_NAME}"
        subprocess.run([require("openssl"), *command.split()], cwd=folder, check=True, capture_output=True)


@asynccontextmanager
async def front(address, folder, *, mutual=False):
    """The address of a front that wants a client certificate if `mutual`, and otherwise `API_KEY`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem", folder / "server.key")
    context.load_verify_locations(folder / "ca.pem")
    context.verify_mode = ssl.CERT_REQUIRED if mutual else ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])

    async def serve(reader, writer):
        with suppress(OSError, EOFError, asyncio.CancelledError):
            opening = await reader.readexactly(_PREFACE_BYTES)
            while (frame := await _read_frame(reader))[3] != _HEADERS:
                opening += frame
            if mutual or _API_KEY_BITS in "".join(f"{byte:08b}" for byte in frame):
                answers, upstream = await asyncio.open_connection(*address.split(":"))
                upstream.write(opening + frame)
                await asyncio.gather(_pump(reader, upstream), _pump(answers, writer))
            else:
                await _refuse(frame, reader, writer)
        writer.close()

    async with await asyncio.start_server(serve, HOST, 0, ssl=context) as server:
        yield f"{HOST}:{server.sockets[0].getsockname()[1]}"


async def _read_frame(reader):
    head = await reader.readexactly(9)
    return head + await reader.readexactly(int.from_bytes(head[:3]))


async def _pump(reader, writer):
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
    finally:
        writer.close()


async def _refuse(frame, reader, writer):
    """Answer each call with gRPC's UNAUTHENTICATED."""
    fields = {b":status": b"200", b"content-type": b"application/grpc", b"grpc-status": b"16"}
    block = b"".join(bytes([0, len(name), *name, len(value), *value]) for name, value in fields.items())
    writer.write(bytes([0, 0, 0, _SETTINGS, 0, 0, 0, 0, 0]))
    while True:
        if frame[3] == _HEADERS:
            writer.write(bytes([0, 0, len(block), _HEADERS, 0b101, *frame[5:9], *block]))
        frame = await _read_frame(reader)
