"""The gateway's client for its providers, and the limits of its tenants."""

import os

from openai import AsyncOpenAI

import seawall
from seawall.clients import protect

store = seawall.connect()
shared = {"store": store, "store_timeout": "2s"}
per_minute = {"limit_refresh_period": "1m", "algorithm": "token_bucket", **shared}

# The main provider's limits.
requests = seawall.RateLimiter("llm-requests", limit_for_period=600, **per_minute)
tokens = seawall.RateLimiter("llm-tokens", limit_for_period=60_000, **per_minute)
# Each tenant's limits, whichever provider answers.
tenants = seawall.Bulkhead("tenants", max_concurrent_calls=4, **shared)
budgets = seawall.RateLimiter("budgets", limit_for_period=2000, limit_refresh_period="1d", **shared)

main = AsyncOpenAI(base_url=os.environ["MAIN_URL"], api_key=os.environ["MAIN_KEY"])
spare = AsyncOpenAI(base_url=os.environ["SPARE_URL"], api_key=os.environ["SPARE_KEY"])
llm = protect(
    main,
    seawall.Pipeline(
        seawall.standard("llm", store=store, retry={"max_retry_after": "2s"}), requests
    ),
    tokens=tokens,
    budget=budgets.keyed_by(lambda request: request.params["user"]),
    failover=protect(spare, seawall.standard("llm-spare", store=store)),
)
