"""Rollouts: play a policy on a suite, with batched inference in this process and simulators in workers."""
