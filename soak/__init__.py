"""Runs a million jobs through real processes while the processes, the store and the network fail.

`python -m soak` starts a producer, four workers and the travel shop's two web processes, all on
loopback. On PostgreSQL, each reaches a primary with a synchronous standby through its own relay.

| Module | Has |
|---|---|
| `plan` | The sizes, the limits, and what each run must do |
| `service`, `producer` | The application. It writes what it sent and what it ran to the `ledger` |
| `fleet`, `sites`, `faults` | The processes, the stores, and what goes wrong |
| `checks/` | What must hold all the same. They read the ledger, and assume no speed |
| `shop/` | The travel shop's customers, its unreliable partners and its checks |
| `run` | One soak, from start to verdict |
"""
