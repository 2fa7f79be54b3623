"""What is sent, and when: named workloads, traces, and the user's own prompts."""
