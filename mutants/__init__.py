"""Mutation testing: break one line at a time, and see whether a test fails.

A *mutant* is the source with one small change. It is *killed* if a test fails, and else *survives*.

    make mutants ARGS="--seed 7 --count 200"

The method:

1. Copy one commit to a folder under build/. The checkout is never changed. The same command
   continues a run that was interrupted.
2. Choose lines uniformly from those in `TARGETS` that an operator can change (see operators.py),
   and one change for each line.
3. Run `TESTS` once with a probe on each statement, to learn which tests reach it. Later samples
   reuse this map, and probe only new or changed tests. Tests of structure, docs and types are not
   among them.
4. For each mutant, run the tests that reach its line, the nearest and quickest first, until one
   kills it. Stop after `--budget` seconds' worth of tests. The same command with a larger budget
   continues with the tests that were left.
5. A test kills a mutant if it fails with it, then passes without it, and then fails with it again.
   A crash or a hang is a failure. Each mutant's file under build/ names the test and its error.

A mutant survives if no test reaches it, if all its tests pass, or if the budget ends first. Read
the survivors: one that no user could tell from the original is *equivalent*, and needs no test. The
figure to report is the other survivors, as a share of all the mutants. Measure it on a new seed.

The operators follow those of mutmut and Cosmic Ray, but neither library fits. They cannot change
SQL or Lua, which hold much of the logic of the queue and the stores. mutmut 3 does not change code
outside functions, such as the settings' defaults. Cosmic Ray runs one fixed test command for every
mutant, which here would take minutes each time.
"""

TARGETS = ("core/classify", "policies", "work", "election", "stores")

#: The folders of tests/ that may kill a mutant.
TESTS = (
    *("cli", "clients", "config", "core", "django", "election", "extend", "health", "policies"),
    *("runtimes", "stores", "telemetry", "testing", "web/actuator", "web/middleware", "work"),
)
#: Tests in those folders that read the source instead of running it.
NOT_BEHAVIOUR = "not mypy and not test_thread_starts and not test_metrics_page"

#: What many test files import. None of these may import seawall, or start a thread.
LIBRARIES = (
    *("aiohttp", "asyncio", "click.testing", "django.db.models", "fastapi", "flask", "httpx"),
    *("httpx2", "hypothesis.stateful", "psycopg", "pydantic", "redis", "requests", "trio", "yaml"),
    *("sqlalchemy.ext.asyncio", "sqlalchemy.orm", "anthropic", "boto3", "openai"),
)
