"""Programs that tests run in a fresh process."""
