"""What the workers of `test_fleet` run."""

import os

import seawall


def define(store, release="test"):
    queue, flow = seawall.Queue("q", store, lease="1s"), seawall.Workflow("w", store, lease="1s")
    flow.step(name="step")(lambda ctx: None)
    task = queue.task(name="tick")(lambda release: None)
    settings = {"every": "100ms", "missed": "all", "overlap": True}
    return queue, flow, [task.schedule(args=[release], **settings), flow.schedule(**settings)]


if "RELEASE" in os.environ:
    queue, flow, _ = define(seawall.connect(), os.environ["RELEASE"])
