"""The prefill worker: computes prompts, and holds their pages for a decode worker."""
