"""The faults. Each function starts one fault, waits, and then repairs it."""

import time

from soak.plan import PATIENCE
from soak.sites import BASE_RTT
from tests.support.servers import until

# PostgreSQL's reply to a statement that changed or returned a row.
DID_SOMETHING = r"(INSERT 0|UPDATE|DELETE|SELECT) [1-9]\d*\x00"


def kill(fleet, random):
    node = random.choice(fleet.replaceable)
    node.await_work(since=time.time())
    for each in (node, *fleet.webs[1:]):
        each.require_running()
        fleet.kills.append((each.process.pid, time.time()))
        each.kill()
        each.start()


def stop(fleet, random):
    """A deploy. Some of the worker's jobs would outlast its grace period."""
    node = random.choice(fleet.replaceable)
    node.await_work()
    fleet.stops.append(node.stop())
    node.start()
    for web in fleet.webs[1:]:
        web.stop()
        web.start()


def pause(fleet, random):
    """A worker is frozen, and wakes up with work that others have taken over."""
    node, began = random.choice(fleet.workers), time.time()
    frozen = [node, *random.sample(fleet.webs, len(fleet.webs) // 2)]
    for each in frozen:
        each.process.suspend()
    time.sleep(fleet.pace.outage)
    for each in frozen:
        each.process.resume()
    # On SQLite, it may have held the write lock.
    fleet.cut_off(began, node if node.relay else None)


def lock(fleet, random):
    """SQLite's outage: a writer holds the lock."""
    began = time.time()
    with fleet.site.connect() as db:
        db.execute("BEGIN IMMEDIATE")
        time.sleep(fleet.pace.outage)
    fleet.cut_off(began)


def restart(fleet, random):
    """The server is killed, and recovers from its log."""
    site, began = fleet.site, time.time()
    site.primary.kill()
    time.sleep(fleet.pace.outage / 4)
    site.primary.start()
    if site.standby:
        is_synchronous = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync'"
        until(lambda: site.sql(is_synchronous), PATIENCE, 0.1)
    fleet.cut_off(began)


def frozen_server(fleet, random):
    began = time.time()
    fleet.site.primary.pause()
    time.sleep(fleet.pace.outage)
    fleet.site.primary.resume()
    fleet.cut_off(began)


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

    def sessions():
        return {pid for name, pid in fleet.site.sessions() if name == node.name}

    before = sessions()
    node.relay.strand()
    fleet.stranded |= before | sessions()
    time.sleep(fleet.pace.outage)
    # The server's keepalives would end them later.
    for pid in before:
        fleet.site.sql(f"SELECT pg_terminate_backend({pid})")
    node.relay.disconnect()


def connection_limit(fleet, random):
    """A worker with running jobs loses its connections, and gets only one or two back."""
    node = random.choice(fleet.workers)
    fleet.site.sql(f"ALTER ROLE {node.name} CONNECTION LIMIT {random.choice([1, 2])}")
    node.relay.disconnect()
    time.sleep(max(1.3 * fleet.pace.lease, fleet.pace.outage))
    fleet.site.sql(f"ALTER ROLE {node.name} CONNECTION LIMIT -1")


def silent_standby(fleet, random):
    """Every commit waits, and the server does not notice a client that hangs up meanwhile."""
    began = time.time()
    fleet.site.replication.black_hole()
    time.sleep(fleet.pace.outage)
    fleet.site.replication.heal()
    fleet.cut_off(began)


def promotion(fleet, random):
    """The primary dies with commits that the standby never got, and the standby takes over."""
    site, began = fleet.site, time.time()
    site.replication.strand()
    time.sleep(fleet.pace.outage)
    site.primary.kill()
    site.replication.disconnect()
    site.standby.promote()
    site.primary, site.standby = site.standby, None
    for node in fleet.nodes:
        node.relay.retarget(site.primary.port)
    fleet.cut_off(began)


def stop_in_a_black_hole(fleet, random):
    node = random.choice(fleet.replaceable)
    node.await_work()
    began = time.time()
    node.relay.black_hole()
    time.sleep(random.uniform(0, fleet.pace.outage / 4))
    fleet.stops.append(node.stop())
    node.relay.heal()
    fleet.cut_off(began, node)
    node.start()


#: One cycle of faults on each store.
CYCLES = {
    "sqlite": (kill, kill, kill, stop, pause, lock),
    "postgres": (
        *(kill, kill, kill, stop, pause, restart, frozen_server, silent_standby, promotion),
        *(latency, cut_replies, black_hole, dead_connections, connection_limit),
        stop_in_a_black_hole,
    ),
}
FAULTS = {fault.__name__: fault for cycle in CYCLES.values() for fault in cycle}
