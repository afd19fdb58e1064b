"""Deep copies of handles, which Django makes of whatever `setUpTestData` keeps."""

from copy import deepcopy

import seawall


def test_a_copied_handle_shares_the_store_and_the_declarations(tmp_path):
    with seawall.connect(tmp_path / "copies.db") as store:
        queue, workflow = seawall.Queue("q", store), seawall.Workflow("w", store)
        task, step = queue.task(name="t")(lambda: None), workflow.step(name="s")(lambda ctx: None)
        for each in (store, queue, workflow, task, step, task.schedule(every="1h")):
            assert deepcopy(each) is each

        handles = task.enqueue(), workflow.start()
        job, run = deepcopy(handles)
        assert (job, run) == handles
        assert (job.state, run.status) == ("ready", "pending")
