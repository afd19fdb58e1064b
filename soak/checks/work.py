"""Checks of the work: nothing lost, nothing half done, no order broken and no limit exceeded."""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

from soak import plan


def lost_jobs(ledger):
    for job in ledger.events("job"):
        attempt = ledger.recorded(job.name)
        if attempt is None or attempt.key != job.key:
            yield f"{job.name} was acknowledged as {job.key}, and its last attempt is {attempt}"


def duplicates(ledger):
    """Each job, tick and step has one idempotency key, and each of its attempts a new fence."""
    for name, attempts in ledger.attempts.items():
        for first, second in pairwise(attempts):
            if first.key != second.key:
                yield f"{name} ran as {first.key} and as {second.key}"
            elif first.fence == second.fence:
                yield f"{name} ran twice with the fence {first.fence}"


def two_leaders(ledger):
    for before, after in pairwise(sorted(ledger.events("term"), key=lambda it: it.since)):
        if after.fence <= before.fence or after.since < float(before.name):
            yield f"the term {after.fence} does not follow the term {before.fence}"


def half_done_runs(ledger):
    """A run made its steps and no others. Each undo got the key of its step."""
    made = defaultdict(dict)
    for name in ledger.attempts:
        run, _, step = name.partition("/")
        if "." in run:
            made[run][step] = ledger.recorded(name)
    due = {}
    for run in (each.name for each in ledger.events("run")):
        due[run] = "compensated" if ".fails." in run else "completed"
        steps, expected = made[run], {step for stage in plan.stages(run) for step in stage}
        if steps.keys() != expected or None in steps.values():
            done = sorted(step for step in steps if steps[step])
            yield f"{run} made {done}, and should have made {sorted(expected)}"
        elif any(steps[it].key != steps[it.removeprefix("undo ")].key for it in steps):
            yield f"{run} undid a step under another key"
    for report in ledger.events("status"):
        if due.get(report.name, report.key) != report.key:
            yield f"{report.name} was reported as {report.key}"


def _sequences(ledger):
    """Yields lists of stages. A stage is a list of names, which end before the next ones begin."""
    partitions = defaultdict(list)
    for job in ledger.events("job"):
        if job.name.startswith("ordered/"):
            partitions[job.name.split("/")[1]].append([job.name])
    for run in (each.name for each in ledger.events("run")):
        stages = [[f"{run}/{step}" for step in stage] for stage in plan.stages(run)]
        if run.startswith("transfer."):
            partitions[run.split(".")[1]] += stages
        else:
            yield stages
    yield from partitions.values()


def broken_order(ledger):
    """The steps of a run, and the jobs and runs of an ordered partition."""

    def end(name):
        # An undo runs again, out of turn, if an earlier attempt of its step ends late.
        attempts = ledger.attempts[name]
        ends = [it.time for it in attempts if it.event == "done"] or [math.inf]
        return min(ends) if "/undo " in name else attempts[-1].time

    for stages in _sequences(ledger):
        ran = filter(None, ([it for it in stage if it in ledger.attempts] for stage in stages))
        for before, after in pairwise(ran):
            last, first = max(before, key=end), min(after, key=lambda it: _start(ledger, it))
            if (early := end(last) - _start(ledger, first)) > 0:
                yield f"{first} began {early:.3f} s before {last} ended"


def _start(ledger, name):
    return min(it.since for it in ledger.attempts[name])


def running_peaks(ledger):
    """Yields each thing that has a limit on running work, its limit, and the most that ran."""
    scopes = defaultdict(list)
    for name in ledger.attempts:
        if name.startswith("capped/") and (attempt := ledger.recorded(name)):
            partition = f"capped/{name.split('/')[1]}"
            scopes["capped", plan.MAX_CAPPED].append(attempt)
            scopes[partition, plan.MAX_CAPPED_PER_PARTITION].append(attempt)
        elif "/pay " in name and (attempt := ledger.recorded(name)):
            scopes[name.split("/")[0], plan.MAX_ITEMS].append(attempt)
    for (scope, limit), attempts in scopes.items():
        changes = sorted(each for it in attempts for each in ((it.since, 1), (it.time, -1)))
        yield scope, limit, max(accumulate(change for _, change in changes))


def too_many_running(ledger):
    for scope, limit, peak in running_peaks(ledger):
        if peak > limit:
            yield f"{scope} ran {peak} at once, and its limit is {limit}"


def too_fast(ledger):
    """A batch of jobs starts no faster than its rate limit allows, counted from its enqueue.

    Windows that begin later would be unfair: a busy worker starts a job long after it took the
    permit. A worker may also hold the permits of one period before the batch arrives.
    """
    batches = defaultdict(list)
    for job in ledger.events("job"):
        if (queue := job.name.partition("/")[0]) in plan.RATES:
            starts = [it.since - job.since for it in ledger.attempts.get(job.name, ())]
            batches[queue, job.name.rpartition("/")[0]] += starts
    for (queue, batch), starts in batches.items():
        permits, period = plan.RATES[queue]
        held = 1 if queue == "metered" else 0
        for count, start in enumerate(sorted(starts), 1):
            if count > permits * (start // period + 1 + held):
                yield f"{count} jobs of {batch} began in {start:.3f} s, at {permits} in {period} s"
                break


def missing_ticks(ledger, began, ended):
    """Each tick from `began` to `ended` ran. `duplicates` finds a tick that made two jobs."""
    for tick in range(math.ceil(began / plan.TICK), math.floor(ended / plan.TICK) + 1):
        for schedule in ("tick of a job", "tick of a run"):
            if not ledger.recorded(name := f"{schedule}/{tick * plan.TICK}"):
                yield f"{name} did not run"
