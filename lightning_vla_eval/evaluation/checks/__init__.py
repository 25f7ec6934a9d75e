"""Checks for what looks wrong in a set-up. Each gives a sentence, and the evaluator warns of it once."""
