"""The gateway's one endpoint, which streams an answer as plain text."""

from typing import Annotated

from fastapi import Body, FastAPI, Header
from fastapi.responses import JSONResponse, StreamingResponse

from gateway.llm import budgets, llm, tenants
from seawall import PermanentError, RequestNotPermitted
from seawall.web import ASGIMiddleware, Limit, problem_for

app = FastAPI()
# The bulkhead is not among the client's policies, because their rejections fail over.
app.add_middleware(
    ASGIMiddleware, Limit(tenants.keyed_by(lambda request: request.header("X-Tenant")))
)


@app.exception_handler(RequestNotPermitted)
def out_of_tokens(request, error):
    if isinstance(error, PermanentError):
        return JSONResponse({"detail": "The question is too long."}, 413)
    return problem_for(error, inbound=error.policy == budgets.name)


@app.post("/ask")
async def ask(question: Annotated[str, Body(embed=True)], x_tenant: Annotated[str, Header()]):
    stream = await llm.chat.completions.create(
        model="small",
        messages=[{"role": "user", "content": question}],
        max_tokens=200,
        stream=True,
        user=x_tenant,
    )

    async def text():
        async with stream:
            async for chunk in stream:
                yield chunk.choices[0].delta.content or ""

    return StreamingResponse(text(), media_type="text/plain")
