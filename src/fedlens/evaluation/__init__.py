"""From a stored run to evidence: calibration, metrics, explanations and the membership audit."""
