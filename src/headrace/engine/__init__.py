"""Runs requests: the memory plan, the prompt pass, the decode step and the scheduler."""
