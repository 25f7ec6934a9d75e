"""The held-out pass: sample a policy on demonstrations that it was not trained on, and score the samples."""
