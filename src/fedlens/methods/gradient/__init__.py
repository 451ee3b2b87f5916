"""Training in rounds of gradient steps: FedAvg and its kin."""
