"""The checks. They run only in a probe's process, so they may import torch, hang or crash."""
