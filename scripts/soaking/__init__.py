"""The soak test, and the private network and storage servers that it shares with the tests."""
