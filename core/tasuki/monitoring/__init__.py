"""What every service shows an operator: metrics, probes and traces."""
