"""A stand-in for OpenAI's and Anthropic's APIs on loopback, which follows a script.

Each request takes the next `Step`, and succeeds when there is none. A reply always uses `INPUT`
and `OUTPUT` tokens.
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT, OUTPUT = 7, 13
WORDS = ["one ", "two ", "three"]


@dataclass
class Step:
    """A stream sends `events` events, or all, and `then` ends, or does "cut", "error" or "hang".

    With "eof" it ends cleanly, but without `[DONE]`. With "ping" it sends pings until it is left.
    Any other reply can be cut or hang before it starts. `body` replaces the reply, or the events.
    """

    status: int = 200
    headers: dict = field(default_factory=dict)
    events: int | None = None
    then: str | None = None
    body: dict | list | bytes | None = None


class LlmServer(ThreadingHTTPServer):
    """`requests` has the body of each request: a dict if it is JSON, and otherwise bytes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script, self.requests, self.headers, self.paths = [], [], [], []
        self.release = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.release.set()
        self.script, self.requests, self.headers, self.paths = [], [], [], []
        self.release = threading.Event()

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_POST(self):
        server, self.release = self.server, self.server.release
        body = self._read_body()
        body = json.loads(body) if "json" in self.headers.get("Content-Type", "") else body
        server.requests.append(body)
        server.headers.append(self.headers)
        server.paths.append(self.path)
        step = server.script.pop(0) if server.script else Step()
        if step.status == 200 and isinstance(body, dict) and body.get("stream"):
            self._stream(step, step.body or events_for(self.path, body))
        elif step.then:
            self._break(step)
        else:
            self._reply(step)

    def do_GET(self):
        self.server.requests.append(None)
        self.server.paths.append(self.path)
        step = self.server.script.pop(0)
        return self._stream(step, step.body) if "stream=true" in self.path else self._reply(step)

    def _reply(self, step):
        reply = step.body or (reply_for(self.path) if step.status == 200 else _ERROR)
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self._start(step, "application/json", {"Content-Length": str(len(content))})
        self.wfile.write(content)

    def _read_body(self):
        if "Content-Length" in self.headers:
            return self.rfile.read(int(self.headers["Content-Length"]))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def _start(self, step, content_type, headers):
        self.send_response(step.status)
        for name, value in {"Content-Type": content_type, **headers, **step.headers}.items():
            self.send_header(name, value)
        self.end_headers()

    def _stream(self, step, events):
        self._start(step, "text/event-stream", {"Transfer-Encoding": "chunked"})
        for event in events[: step.events] + [_ERROR] * (step.then == "error"):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self._chunk(f"{name}data: {json.dumps(event)}\n\n")
        if step.then in ("cut", "hang"):
            return self._break(step)
        while step.then == "ping" and not self.release.wait(0.01):
            self._chunk("event: ping\ndata: {}\n\n" if "/messages" in self.path else ": ping\n\n")
        if "completions" in self.path and step.then != "eof":
            self._chunk("data: [DONE]\n\n")
        self._chunk("")

    def _chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def _break(self, step):
        if step.then == "hang":
            self.release.wait(60)
        self.close_connection = True


_ERROR = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
_USAGE = {"input_tokens": INPUT, "output_tokens": OUTPUT}
_CHAT_USAGE = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}


def reply_for(path):
    common, text = {"id": "id-1", "model": "model"}, "".join(WORDS)
    if "/messages" in path:
        content = [{"type": "text", "text": text}]
        message = {"type": "message", "role": "assistant", "content": content}
        return {**common, **message, "stop_reason": "end_turn", "usage": _USAGE}
    if "/responses" in path:
        usage = {**_USAGE, "total_tokens": INPUT + OUTPUT}
        return {**common, "object": "response", "status": "completed", "output": [], "usage": usage}
    message = {"role": "assistant", "content": text}
    choices = [{"index": 0, "finish_reason": "stop", "message": message}]
    completion = {"object": "chat.completion", "created": 1, "choices": choices}
    return {**common, **completion, "usage": _CHAT_USAGE}


def events_for(path, body):
    reply = reply_for(path)
    if "/messages" in path:
        start = {**reply, "content": [], "usage": {**_USAGE, "output_tokens": 1}}
        deltas = [{"type": "text_delta", "text": word} for word in WORDS]
        end = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": OUTPUT}}
        block = {"type": "text", "text": ""}
        return [
            {"type": "message_start", "message": start},
            {"type": "content_block_start", "index": 0, "content_block": block},
            *({"type": "content_block_delta", "index": 0, "delta": each} for each in deltas),
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", **end},
            {"type": "message_stop"},
        ]
    if "/responses" in path:
        created = {**reply, "status": "in_progress", "usage": None}
        return [
            {"type": "response.created", "sequence_number": 0, "response": created},
            {"type": "response.completed", "sequence_number": 1, "response": reply},
        ]
    chunk = {**reply, "object": "chat.completion.chunk", "usage": None}
    deltas = [{"role": "assistant", "content": WORDS[0]}, *({"content": it} for it in WORDS[1:])]
    events = [{**chunk, "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events[-1]["choices"][0]["finish_reason"] = "stop"
    if body.get("stream_options", {}).get("include_usage"):
        events.append({**chunk, "choices": [], "usage": _CHAT_USAGE})
    return events
