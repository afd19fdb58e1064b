"""A stand-in for an LLM provider: OpenAI's chat endpoint, with limits on requests and tokens.

Like a real provider, it counts `max_tokens` when a request starts, and gives back what the answer
did not use. While `is_down` is set, it answers 503.
"""

import asyncio
import json
import math
import time
from collections import Counter

from aiohttp import web


class Bucket:
    """Holds up to `limit`, and refills steadily by that much in each `period`."""

    def __init__(self, limit, period):
        self.limit, self.rate = limit, limit / period
        self.level, self.filled_at = limit, time.monotonic()

    def add(self, amount):
        """Refill, add `amount`, and return the level."""
        now = time.monotonic()
        refilled = min(self.level + (now - self.filled_at) * self.rate, self.limit)
        self.level, self.filled_at = min(refilled + amount, self.limit), now
        return self.level

    def wait_for(self, amount):
        return max(amount - self.add(0), 0) / self.rate


class Provider:
    """Every answer is the provider's `name`, repeated to a quarter of `max_tokens`."""

    def __init__(self, name, requests=600, tokens=60_000, period=60, seconds_per_answer=0.3):
        self.name, self.seconds_per_answer = name, seconds_per_answer
        self.requests, self.tokens = Bucket(requests, period), Bucket(tokens, period)
        self.counts, self.is_down = Counter(requests=0, throttled=0, tokens=0), False

    async def start(self):
        """Serve on a free port of this machine. Returns the server's runner and its URL."""
        app = web.Application()
        app.router.add_post("/chat/completions", self.complete)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner, f"http://127.0.0.1:{runner.addresses[0][1]}"

    async def complete(self, request):
        body = await request.json()
        self.counts["requests"] += 1
        if self.is_down:
            return _error(503, "server_error", {})
        prompt = sum(len(each["content"]) for each in body["messages"]) // 4
        maximum, output = body["max_tokens"], body["max_tokens"] // 4
        if wait := max(self.requests.wait_for(1), self.tokens.wait_for(prompt + maximum)):
            self.counts["throttled"] += 1
            retry_after = {"retry-after-ms": str(math.ceil(wait * 1000))}
            return _error(429, "rate_limit_exceeded", {**self._remaining(), **retry_after})
        self.requests.add(-1)
        self.tokens.add(-prompt - maximum)
        answer = self._stream if body.get("stream") else self._reply
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        return await answer(request, body, {**usage, "total_tokens": prompt + output})

    async def _reply(self, request, body, usage):
        await asyncio.sleep(self.seconds_per_answer)
        self._settle(body, usage)
        message = {"role": "assistant", "content": f"{self.name} " * usage["completion_tokens"]}
        choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
        reply = {**_common(body, "chat.completion"), "choices": choices, "usage": usage}
        return web.json_response(reply, headers=self._remaining())

    async def _stream(self, request, body, usage):
        headers = {"Content-Type": "text/event-stream", **self._remaining()}
        await (response := web.StreamResponse(headers=headers)).prepare(request)
        common = _common(body, "chat.completion.chunk")
        choices = [{"index": 0, "delta": {"content": f"{self.name} "}, "finish_reason": None}]
        try:
            for _ in range(usage["completion_tokens"]):
                await response.write(_event({**common, "choices": choices}))
                await asyncio.sleep(self.seconds_per_answer / usage["completion_tokens"])
        finally:
            self._settle(body, usage)
        if body.get("stream_options", {}).get("include_usage"):
            await response.write(_event({**common, "choices": [], "usage": usage}))
        await response.write(b"data: [DONE]\n\n")
        return response

    def _settle(self, body, usage):
        self.tokens.add(body["max_tokens"] - usage["completion_tokens"])
        self.counts["tokens"] += usage["total_tokens"]

    def _remaining(self):
        return {
            "x-ratelimit-remaining-requests": str(int(self.requests.add(0))),
            "x-ratelimit-remaining-tokens": str(int(self.tokens.add(0))),
        }


def _common(body, kind):
    return {"id": "chatcmpl-1", "object": kind, "created": int(time.time()), "model": body["model"]}


def _event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def _error(status, code, headers):
    error = {"message": code, "type": code, "param": None, "code": code}
    return web.json_response({"error": error}, status=status, headers=headers)
