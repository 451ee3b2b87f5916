"""Many runs at once: ablations and hyperparameter searches."""
