"""The gateway's client for its providers. All of the guarding is here."""

import os

from openai import AsyncOpenAI

import seawall
from seawall.clients import protect

main = AsyncOpenAI(base_url=os.environ["MAIN_URL"], api_key=os.environ["MAIN_KEY"])
spare = AsyncOpenAI(base_url=os.environ["SPARE_URL"], api_key=os.environ["SPARE_KEY"])

store = seawall.connect()
shared = {"store": store, "store_timeout": "2s"}
per_minute = {"limit_refresh_period": "1m", "algorithm": "token_bucket", **shared}
requests = seawall.RateLimiter("llm-requests", limit_for_period=600, **per_minute)
tokens = seawall.RateLimiter("llm-tokens", limit_for_period=60_000, **per_minute)
tenants = seawall.Bulkhead("llm-tenants", max_concurrent_calls=4, **shared)
by_tenant = tenants.keyed_by(lambda request: request.headers["X-Tenant"])
spare = protect(spare, seawall.standard("llm-spare", store=store))
use_spare = seawall.Fallback(lambda error, request: spare.chat.completions.create(**request.params))
policies = seawall.Pipeline(by_tenant, use_spare, seawall.standard("llm", store=store), requests)
llm = protect(main, policies, tokens=tokens)
