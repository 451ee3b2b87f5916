"""Attacks on what a run shares: who trained, and what one update gives back."""
