"""What a label means: its loss, its decision, its strata and its metrics."""
