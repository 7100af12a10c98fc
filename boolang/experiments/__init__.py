"""Experiments on a VM. They return records and print nothing."""
