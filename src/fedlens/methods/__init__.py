"""How models are fitted from what the sites send. `pipeline.py` picks the steps of a run."""
