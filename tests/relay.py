"""A TCP relay on loopback that counts, delays, cuts and spoils what passes through it."""

import asyncio
import contextlib
import threading


class Relay:
    def __init__(self, *ports, delay=0.0):
        # The first port that answers gets the connection, as behind a load balancer.
        self.ports, self.delay = ports, delay
        # The connections that clients have opened, and the bytes that they have sent and received.
        self.connections = self.sent = self.received = 0
        # This is given the direction, "up" or "down", and some bytes. It returns the bytes to pass on, or
        # None to cut the connection.
        self.meddle = lambda direction, data: data
        self._loop, self._tasks = asyncio.new_event_loop(), set()

    def __enter__(self):
        self._server = self._loop.run_until_complete(asyncio.start_server(self._connect, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        async def stop():
            self._server.close()
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @contextlib.contextmanager
    def cut_off(self):
        """Cut every connection that passes any bytes, as if the server were away."""
        before, self.meddle = self.meddle, lambda direction, data: None
        try:
            yield
        finally:
            self.meddle = before

    async def _connect(self, from_client, to_client):
        self.connections += 1
        self._tasks.add(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError), contextlib.ExitStack() as stack:
            stack.callback(to_client.transport.abort)
            for port in self.ports:
                with contextlib.suppress(OSError):
                    from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
                    stack.callback(to_server.transport.abort)
                    await asyncio.gather(
                        self._pump("up", from_client, to_server), self._pump("down", from_server, to_client)
                    )
                    return

    async def _pump(self, direction, reader, writer):
        with contextlib.suppress(OSError):
            sent_before = 0
            while data := await reader.read(1 << 20):
                data = self.meddle(direction, data)
                if not data:
                    break
                if direction == "up":
                    self.sent += len(data)
                else:
                    self.received += len(data)
                    # Only the first bytes after a request are delayed, as by a round trip.
                    await asyncio.sleep(self.delay if self.sent != sent_before else 0)
                    sent_before = self.sent
                writer.write(data)
                await writer.drain()
        writer.close()


def once(condition, change):
    """Return a function for `Relay.meddle` that changes the first bytes that meet a condition.

    Its attribute `done` says whether it has.
    """

    def meddle(direction, data):
        if meddle.done or not condition(direction, data):
            return data
        meddle.done = True
        return change(data)

    meddle.done = False
    return meddle
