"""The keys, secret shares and masks of secure aggregation. `federation/secure` has its messages."""
