"""Stored replies to scores, and scores to a comparison. Nothing in here generates."""
