from functools import partial

from tasuki.child import run_child
from tasuki.settings import WorkerSettings
from tasuki.worker.process import run_worker
from tasuki_prefill.service import add_prefill_service

main = partial(run_worker, add_prefill_service)

if __name__ == "__main__":
    run_child(main, WorkerSettings)
