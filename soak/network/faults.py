"""The network faults. Each function starts one fault, waits, and then repairs it."""

import time

from soak.network.fleet import BASE_RTT

# PostgreSQL's reply to a statement that changed or returned a row.
DID_SOMETHING = r"(INSERT 0|UPDATE|DELETE|SELECT) [1-9]\d*\x00"


def latency(fleet, random):
    for node in fleet.nodes:
        node.relay.shape(rtt=random.uniform(0.005, 0.02) * fleet.pace.lease)
    time.sleep(fleet.pace.outage)
    for node in fleet.nodes:
        node.relay.shape(rtt=BASE_RTT)


def cut_replies(fleet, random):
    """The server commits, and the connection closes in place of the reply."""
    for node in fleet.nodes:
        node.relay.cut_replies(DID_SOMETHING, times=None, chance=0.08, seed=random.random())
    time.sleep(fleet.pace.outage)
    for node in fleet.nodes:
        node.relay.heal()


def black_hole(fleet, random):
    """Nothing arrives, and nobody is told. What was sent arrives afterwards."""
    nodes, began = [fleet.producer, random.choice(fleet.workers)], time.time()
    for node in nodes:
        node.relay.black_hole()
    time.sleep(fleet.pace.outage)
    for node in nodes:
        node.relay.heal()
        fleet.cut_off(began, node)


def dead_connections(fleet, random):
    """The open connections go silent for good, as when a NAT forgets them. New ones work."""
    node = random.choice(fleet.workers)
    before = fleet.sessions(node)
    node.relay.strand()
    fleet.stranded |= before | fleet.sessions(node)
    time.sleep(fleet.pace.outage)
    # The server's keepalives would end them later.
    for pid in before:
        fleet.primary.sql(f"SELECT pg_terminate_backend({pid})")
    node.relay.disconnect()


def connection_limit(fleet, random):
    """A worker with running jobs loses its connections, and gets only one or two back."""
    node = random.choice(fleet.workers)
    fleet.primary.sql(f"ALTER ROLE {node.name} CONNECTION LIMIT {random.choice([1, 2])}")
    node.relay.disconnect()
    time.sleep(max(1.3 * fleet.pace.lease, fleet.pace.outage))
    fleet.primary.sql(f"ALTER ROLE {node.name} CONNECTION LIMIT -1")


def silent_standby(fleet, random):
    """Every commit waits, and the server does not notice a client that hangs up meanwhile."""
    fleet.require_standby()
    began = time.time()
    fleet.replication.black_hole()
    time.sleep(fleet.pace.outage)
    fleet.replication.heal()
    fleet.cut_off(began)


def promotion(fleet, random):
    """The primary dies with commits that the standby never got, and the standby takes over."""
    fleet.require_standby()
    began = time.time()
    fleet.replication.strand()
    time.sleep(fleet.pace.outage)
    fleet.primary.kill()
    fleet.replication.disconnect()
    fleet.standby.promote()
    fleet.primary, fleet.standby = fleet.standby, None
    for node in fleet.nodes:
        node.relay.retarget(fleet.primary.port)
    fleet.cut_off(began)


def stop(fleet, random):
    """A deploy. Some of the worker's jobs would outlast its grace period."""
    node = random.choice(fleet.workers)
    node.await_work()
    fleet.stops.append(node.stop())
    node.start()


def stop_in_a_black_hole(fleet, random):
    node = random.choice(fleet.workers)
    node.await_work()
    began = time.time()
    node.relay.black_hole()
    time.sleep(random.uniform(0, fleet.pace.outage / 4))
    fleet.stops.append(node.stop())
    node.relay.heal()
    fleet.cut_off(began, node)
    node.start()


FAULTS = {
    fault.__name__: fault
    for fault in (
        latency,
        cut_replies,
        black_hole,
        dead_connections,
        connection_limit,
        silent_standby,
        promotion,
        stop,
        stop_in_a_black_hole,
    )
}
