"""Oracles, emulators and random problems. Nothing here is a test."""
