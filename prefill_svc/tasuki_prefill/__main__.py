from tasuki.worker.process import run_worker
from tasuki_prefill.service import add_prefill_service

run_worker(add_prefill_service)
