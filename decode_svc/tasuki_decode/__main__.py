from tasuki.worker.process import run_worker
from tasuki_decode.service import add_decode_service

run_worker(add_decode_service)
