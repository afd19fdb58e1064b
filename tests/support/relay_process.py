"""The process behind `Relay`. It reads commands from stdin, and ends when stdin does.

It waits in `select`, whose timeout is in microseconds. asyncio and `poll` round up to a
millisecond, which would double a short round trip.
"""

import json
import random
import re
import select
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

CHUNK = 64 * 1024
# A flow stops reading at this many chunks, so that a slow link pushes back on its sender.
MAX_CHUNKS = 16


class Flow:
    """One direction of one connection. An empty chunk is the end of the stream."""

    def __init__(self, connection, source, sink, *, is_reply):
        self.connection, self.source, self.sink, self.is_reply = connection, source, sink, is_reply
        self.chunks = deque()
        self.reading, self.blocked, self.ended = True, False, False

    def deliver(self, now):
        self.blocked = False
        while self.chunks and self.chunks[0][0] <= now:
            due, data = self.chunks.popleft()
            try:
                if not data:
                    self.ended = True
                    self.sink.shutdown(socket.SHUT_WR)
                elif rest := data[self.sink.send(data) :]:
                    data = rest
                    raise BlockingIOError
            except BlockingIOError:
                self.chunks.appendleft((due, data))
                self.blocked = True
                return
            except OSError:
                pass  # That end has gone, which the opposite flow reports.


class Connection:
    """One relayed connection, with a flow in each direction."""

    def __init__(self, client, server):
        for end in (client, server):
            end.setblocking(False)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.up = Flow(self, client, server, is_reply=False)
        self.down = Flow(self, server, client, is_reply=True)
        self.answered, self.stranded, self.cut = True, False, False

    def close(self):
        self.up.source.close()
        self.down.source.close()


class Network:
    """The relay's state: its connections, delays and faults."""

    def __init__(self, listener, target):
        self.listener, self.target = listener, target
        self.connections = []
        self.delay, self.bandwidth, self.dark, self.pattern = 0.0, None, False, None
        self.free_at = {False: 0.0, True: 0.0}
        self.counts = dict.fromkeys(
            ("round_trips", "opened", "peak", "sent", "received", "cuts"), 0
        )

    def shape(self, rtt, bandwidth):
        self.delay, self.bandwidth = rtt / 2, bandwidth

    def black_hole(self):
        self.dark = True

    def heal(self):
        self.dark, self.pattern = False, None

    def strand(self):
        for connection in self.connections:
            connection.stranded = True

    def disconnect(self):
        while self.connections:
            self.connections.pop().close()

    def cut_replies(self, pattern, times, chance, seed):
        self.pattern = re.compile(pattern.encode())
        self.cuts_left = float("inf") if times is None else times
        self.chance, self.random = chance, random.Random(seed)

    def retarget(self, port):
        self.target = port

    def report(self):
        return {**self.counts, "open": sum(each.up.reading for each in self.connections)}

    def run(self):
        while True:
            readers, writers, wait = self.deliver()
            ready = select.select([sys.stdin, self.listener, *readers], writers, [], wait)[0]
            for end in ready:
                if end in readers:
                    self.receive(readers[end])
            if self.listener in ready:
                self.accept()
            if sys.stdin in ready:
                if not (line := sys.stdin.readline()):
                    return
                name, *arguments = json.loads(line)
                print(json.dumps(getattr(self, name)(*arguments)), flush=True)

    def deliver(self):
        """Send what is due. Returns the sockets to wait for, and for how long."""
        readers, writers, due = {}, [], []
        for connection in list(self.connections):
            for flow in (connection.up, connection.down):
                if connection.stranded:
                    flow.chunks.clear()
                elif flow.chunks and not self.dark:
                    flow.deliver(time.monotonic())
                    if flow.blocked:
                        writers.append(flow.sink)
                    elif flow.chunks:
                        due.append(flow.chunks[0][0])
                if flow.reading and len(flow.chunks) < MAX_CHUNKS:
                    readers[flow.source] = flow
            silent = connection.stranded and not (connection.up.reading or connection.down.reading)
            if silent or (connection.up.ended and connection.down.ended):
                self.connections.remove(connection)
                connection.close()
                readers.pop(connection.up.source, None)
        return readers, writers, max(min(due) - time.monotonic(), 0) if due else None

    def accept(self):
        client, _ = self.listener.accept()
        try:
            server = socket.create_connection(("127.0.0.1", self.target))
        except OSError:
            client.close()
            return
        self.connections.append(Connection(client, server))
        self.counts["opened"] += 1
        self.counts["peak"] = max(self.counts["peak"], self.report()["open"])

    def receive(self, flow):
        connection, now = flow.connection, time.monotonic()
        try:
            # On a thin link, small chunks let connections take turns.
            data = flow.source.recv(CHUNK // 8 if self.bandwidth else CHUNK)
        except OSError:
            data = b""
        if not data:
            flow.reading = False
        else:
            self.counts["received" if flow.is_reply else "sent"] += len(data)
            self.counts["round_trips"] += connection.answered and not flow.is_reply
            connection.answered = flow.is_reply
            if flow.is_reply and not connection.cut and self.cuts(data):
                # The server closes when it has worked through its input, and the client hears that.
                connection.cut = True
                connection.up.chunks.append((now, b""))
            if connection.cut:
                return
            if self.bandwidth:
                start = max(now, self.free_at[flow.is_reply])
                now = self.free_at[flow.is_reply] = start + len(data) / self.bandwidth
        flow.chunks.append((now + self.delay, data))

    def cuts(self, reply):
        if not (self.pattern and self.cuts_left and self.pattern.search(reply)):
            return False
        if self.random.random() >= self.chance:
            return False
        self.cuts_left -= 1
        self.counts["cuts"] += 1
        return True


if __name__ == "__main__":
    with suppress(OSError):  # Linux otherwise ends each wait up to 50 microseconds late.
        Path("/proc/self/timerslack_ns").write_text("1")
    with suppress(KeyboardInterrupt):
        Network(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])).run()
