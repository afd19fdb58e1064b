"""The gateway's one endpoint, which streams an answer as plain text."""

from typing import Annotated

from fastapi import Body, FastAPI, Header
from fastapi.responses import StreamingResponse

from gateway.llm import llm
from seawall.web import ASGIMiddleware

app = FastAPI()
# It turns a rejection into a response with Retry-After.
app.add_middleware(ASGIMiddleware)


@app.post("/ask")
async def ask(question: Annotated[str, Body(embed=True)], x_tenant: Annotated[str, Header()]):
    stream = await llm.chat.completions.create(
        model="small",
        messages=[{"role": "user", "content": question}],
        max_tokens=200,
        stream=True,
        extra_headers={"X-Tenant": x_tenant},
    )

    async def text():
        async with stream:
            async for chunk in stream:
                yield chunk.choices[0].delta.content or ""

    return StreamingResponse(text(), media_type="text/plain")
